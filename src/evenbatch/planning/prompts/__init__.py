"""One step of samples that share prompts. Start reading at `_batches.py`. Nothing here is public."""
