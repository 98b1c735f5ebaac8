"""One reader per format, all giving one tidy frame."""
