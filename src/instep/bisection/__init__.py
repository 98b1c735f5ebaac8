"""`instep bisect`: the step check of past commits against the trace of a good one."""
