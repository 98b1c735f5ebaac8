"""Prefect flows: the order of the work."""

import instep.tasks  # noqa: F401  turns telemetry off before Prefect is imported
