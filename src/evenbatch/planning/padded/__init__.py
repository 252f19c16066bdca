"""Batches with at least one padded dimension. Start reading at `_layout.py`. Nothing here is public."""
