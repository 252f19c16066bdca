"""Find out what a transformers model can do on a flat row, and make it do that."""
