"""Turns two sides' traces into a table of gaps and limits. Nothing here names a cause."""
