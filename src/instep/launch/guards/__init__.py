"""The kernel's part in keeping a training from the user's files. For the supervisor, so standard library only."""
