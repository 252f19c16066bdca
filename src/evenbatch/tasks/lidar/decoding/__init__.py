"""Turn a head's outputs into boxes, with NumPy, whether PyTorch or an exported file gave them."""
