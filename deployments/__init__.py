"""The deployments and automations that `instep up` registers."""
