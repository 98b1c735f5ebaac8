"""Keeps tracebacks that say nothing out of a run's log: a finding is no crash."""

import logging

from instep.errors import InputError, MachineError


class Ending(Exception):
    """Carries a verdict through Prefect, which knows a failed run only by an exception."""


def _says_something(record: logging.LogRecord) -> bool:
    """Prefect follows each of the others with the run's final state, which has the same message."""
    return not record.exc_info or not isinstance(record.exc_info[1], Ending | InputError | MachineError | None)


for name in ("prefect.flow_runs", "prefect.task_runs"):
    logging.getLogger(name).addFilter(_says_something)
