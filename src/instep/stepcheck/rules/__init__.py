"""The rules, a file each: they read the table, and yield evidence. `registry` lists them in order."""
