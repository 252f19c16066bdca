"""One-line changes for other libraries' models."""
