"""Ready suites with their training scripts and baselines."""
