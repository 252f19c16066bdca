"""Read users' files. `text` and `records` serve every reader, and the rest read sizes, from `sizes` on."""
