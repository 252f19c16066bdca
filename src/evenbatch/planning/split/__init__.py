"""Context parallelism: which samples a block of ranks splits, and where."""
