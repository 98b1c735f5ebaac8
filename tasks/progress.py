"""Lines of progress, for the run's log in Prefect and for whoever listens to `PROGRESS`."""

import logging

from prefect.context import FlowRunContext
from prefect.logging import get_run_logger

from instep.render.words import printable

PROGRESS = logging.getLogger("instep.progress")
PROGRESS.setLevel(logging.INFO)
PROGRESS.propagate = False
PROGRESS.addHandler(logging.NullHandler())


def say(line: str, level: int = logging.INFO) -> None:
    for logger in (get_run_logger(), PROGRESS) if FlowRunContext.get() else (PROGRESS,):
        logger.log(level, "%s", printable(line))
