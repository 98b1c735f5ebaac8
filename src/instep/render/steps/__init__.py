"""The wording of the step check: its evidence as findings, and what it covered."""
