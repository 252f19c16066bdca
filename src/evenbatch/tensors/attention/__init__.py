"""Attention within the spans of a flat row, and the kernels that compute it."""
