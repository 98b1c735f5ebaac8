"""The step check: two sides' traces in, the first thing that went wrong out."""
