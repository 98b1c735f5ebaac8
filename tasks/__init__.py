"""Prefect tasks, each a thin cover over a procedure."""
