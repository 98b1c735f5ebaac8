"""What is kept of runs: their store, baselines and trends."""
