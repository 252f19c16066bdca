"""What the tests share: oracles, synthetic data, and jobs for real processes to run."""
