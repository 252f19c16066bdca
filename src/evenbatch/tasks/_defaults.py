"""The tasks' default budgets. The command line shows them without importing a task."""

TOKENS = 4096
TRAINING_SECONDS = 60.0
SECONDS = 30.0  # On a CPU, more is slower, as the largest tensors no longer fit the cache.
PILLARS = 48_000
SCANS = 6  # in a batch. Each has a whole grid, however few its pillars
