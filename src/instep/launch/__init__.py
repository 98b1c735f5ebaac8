"""Starts trainings on devices, keeps them apart from the user's files, and ends them."""
