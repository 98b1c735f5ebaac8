"""This folder goes on a training's PYTHONPATH, behind the probe's."""

VARIABLE = "INSTEP_REDIRECT"  # JSON: the user's checkout, and the work tree that stands in for it
