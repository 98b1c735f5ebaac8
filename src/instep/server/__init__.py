"""Prefect's server and worker, and the deployments on them."""

import instep.tasks  # noqa: F401  turns telemetry off before Prefect is imported
