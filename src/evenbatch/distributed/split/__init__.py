"""Context parallelism: a block of ranks computes its samples in pieces, and each gets its own samples' loss."""
