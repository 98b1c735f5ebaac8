"""Prefect tasks, each a thin cover over a plain function."""

import os

# Prefect reads these as it is imported, and its telemetry is off only with both.
os.environ.setdefault("DO_NOT_TRACK", "1")
os.environ.setdefault("PREFECT_SERVER_ANALYTICS_ENABLED", "false")
