"""Pure functions: frames and traces in, findings out."""
