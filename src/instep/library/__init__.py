"""What a training script may import. It uses only the standard library and the framework that the script loaded."""
