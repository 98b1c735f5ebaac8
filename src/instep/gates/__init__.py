"""The checks on full runs, each beside the procedure that feeds it."""
