"""Judges a running job by its ranks' looks."""
