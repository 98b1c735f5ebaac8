"""Accepted runs, and the runs before them."""
