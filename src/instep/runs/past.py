"""A suite's earlier runs: what they concluded, and when their bulk is removed."""

import fcntl
import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from instep.errors import InputError
from instep.records.store import RunFolder
from instep.runs.owners import Owner
from instep.runs.store import stored_runs
from instep.runs.stored_files import read_owner, read_result

LOOK_BACK = 30  # runs


def runs_of(suite: Owner, *, strict: bool = False) -> list[RunFolder]:
    """The newest first. A run too damaged to tell whose it is is left out, or refused if `strict` and it is newer."""
    own: list[RunFolder] = []
    for run in stored_runs(suite.name):
        with suppress(*([] if strict and not own else [InputError])):
            if (owner := read_owner(run)) and suite.owns(owner):
                own.append(run)
    return own


def last_verdicts(suite: Owner, cases: Collection[str], *, before: RunFolder) -> dict[str, dict[str, Any]]:
    """Each case's verdict and causes in the newest other run that had it and came to its end."""
    found: dict[str, dict[str, Any]] = {}
    older = [run for run in runs_of(suite) if run != before and run.id[:15] <= before.id[:15]]
    for run in older[:LOOK_BACK]:
        try:
            result = read_result(run.result)
        except InputError:  # an old run's damage must not stop tonight's
            continue
        if not (result and result.ended):
            continue
        faults = [finding for finding in result.findings if finding.severity == "fault"]
        for case in result.cases:
            causes = sorted({fault.cause for fault in faults if fault.case == case.name})
            found.setdefault(case.name, {"run": run.id, "verdict": case.verdict.value, "causes": causes})
        if found.keys() >= set(cases):
            break
    return found


def prune(suite: Owner, keep: int, spare: Collection[Path] = ()) -> list[str]:
    """Cuts all but the newest `keep` runs down to what trends and baselines read, and returns their ids.

    A run that is under way is left alone, and so is one that holds a path of `spare`.
    """
    pruned = []
    for run in runs_of(suite)[keep:]:
        bulk = _bulk(run)
        if not bulk or any(path.resolve().is_relative_to(run.root) for path in spare):
            continue
        descriptor = os.open(run.root, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for path in bulk:
                shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
            pruned.append(run.id)
        except BlockingIOError:
            continue
        finally:
            os.close(descriptor)
    return pruned


def _bulk(run: RunFolder) -> list[Path]:
    in_cases = [path for case in run.cases() for path in case.root.iterdir() if path != case.measured]
    return [*in_cases, *(path for path in (run.report, run.junit) if path.exists())]
