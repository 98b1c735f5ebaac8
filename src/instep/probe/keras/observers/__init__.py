"""These listen to events and write the trace. They patch nothing, and change nothing of the script's."""
