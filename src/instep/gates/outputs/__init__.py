"""Checks on what a full run leaves behind: its files, what it printed, and what each rank logged."""
