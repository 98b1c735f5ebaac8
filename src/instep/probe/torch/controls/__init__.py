"""What a plan can change in a training. Each is set up only if the plan turns it on."""
