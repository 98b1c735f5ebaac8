"""What the checks `resume` and `reload` record inside a Keras training."""
