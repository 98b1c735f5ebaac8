"""Patches torch, and tells the session what the script does. It changes no number of the training."""
