"""Finds the module and the line at which two sides part. Nothing here trains."""
