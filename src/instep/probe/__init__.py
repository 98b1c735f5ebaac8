"""What runs inside the user's training. It imports only the standard library and what the script loaded."""
