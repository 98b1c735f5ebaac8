"""A run of a suite and its cases, as plain functions. The tasks are thin covers over these."""
