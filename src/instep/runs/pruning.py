"""Cuts old runs down to their results, and keeps that from happening to one that is under way."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from instep.records.store import RunFolder
from instep.runs.store import create_run, stored_runs

KEPT_RUNS = 14


@contextmanager
def under_way(run: RunFolder) -> Iterator[None]:
    descriptor = os.open(run.lock, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        with suppress(OSError):  # some shared file systems have no locks
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        yield
    finally:
        run.lock.unlink(missing_ok=True)
        os.close(descriptor)


@contextmanager
def run_of_command(name: str) -> Iterator[RunFolder]:
    """A new run of a command that has no suite, such as `check`. The older ones are pruned when it ends."""
    with under_way(run := create_run(name)):
        yield run
        # A suite may bear the command's name. Those of instep 0.1.0 have no owner's file.
        own = [each for each in stored_runs(name) if not (each.owner.exists() or each.junit.exists())]
        for old in own[KEPT_RUNS:]:
            with suppress(OSError):  # the verdict matters more
                remove_bulk(old)


def remove_bulk(run: RunFolder) -> bool:
    """Leaves what trends and baselines read. False if there is no more than that, or the run is under way."""
    if not _bulk(run):
        return False
    with _held(run) as is_ours:
        for path in _bulk(run) if is_ours else ():
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
    return is_ours


@contextmanager
def _held(run: RunFolder) -> Iterator[bool]:
    """False while the run is under way. Otherwise a retry of it waits for the block's end."""
    was_there = run.lock.exists()
    with run.lock.open("a") as lock:  # NFS gives an exclusive lock only to a writer
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_ours = True
        except OSError as error:  # where there are no locks, the file alone tells
            is_ours = not (was_there or isinstance(error, BlockingIOError))
        yield is_ours


def _bulk(run: RunFolder) -> list[Path]:
    in_cases = [path for case in run.cases() for path in case.root.iterdir() if path != case.measured]
    return [*in_cases, *(path for path in (run.report, run.junit) if path.exists())]
