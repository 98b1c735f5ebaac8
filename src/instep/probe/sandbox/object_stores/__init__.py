"""Keeps a training's writes from object stores, and shows them to the training as if they had arrived."""
