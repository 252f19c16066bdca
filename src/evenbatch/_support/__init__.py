"""What every layer needs: checks, errors, extras, kernels, whole-file writes and reading users' files."""
