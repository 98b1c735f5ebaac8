"""Patches Keras and its back end, and tells the session what the script does."""
