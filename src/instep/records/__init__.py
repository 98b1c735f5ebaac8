"""What the other layers exchange and store: typed, and of the standard library alone."""
