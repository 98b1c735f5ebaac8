"""Stops a run whose worker has died: nobody could cancel it any more."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil
from prefect.runtime import deployment


@contextmanager
def tied_to_worker(stopped: threading.Event) -> Iterator[None]:
    over = threading.Event()
    if worker := deployment.id and _process_worker():
        threading.Thread(target=_watch, args=(worker, stopped, over), daemon=True).start()
    try:
        yield
    finally:
        over.set()


def _process_worker() -> psutil.Process | None:
    """None where the run is no descendant of its worker, as in a container."""
    for ancestor in psutil.Process().parents():
        with suppress(psutil.Error):
            if {"worker", "start"} <= set(ancestor.cmdline()):
                return ancestor
    return None


def _watch(worker: psutil.Process, stopped: threading.Event, over: threading.Event) -> None:
    while not over.wait(0.5):
        if worker not in psutil.Process().parents():
            stopped.set()
