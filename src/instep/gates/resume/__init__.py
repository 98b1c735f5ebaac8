"""The judge of the check `resume`."""
