"""Batches whose dimensions are all packed. Start reading at `_layout.py`. Nothing here is public."""
