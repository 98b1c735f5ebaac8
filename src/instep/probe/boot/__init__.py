"""The one folder that instep adds to a training's import path."""
