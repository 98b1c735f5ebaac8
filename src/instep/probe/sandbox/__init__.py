"""Keeps what a training writes in a folder of its own, and shows the training the files that it expects."""
