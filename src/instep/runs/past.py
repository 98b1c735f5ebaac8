"""A suite's earlier runs: what they concluded, and when their bulk is removed."""

import fcntl
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from instep.errors import InputError
from instep.records.results import worst
from instep.records.store import RunFolder
from instep.runs.owners import Owner
from instep.runs.store import stored_runs
from instep.runs.stored_files import StoredResult, read_owner, read_result

LOOK_BACK = 30  # runs, not counting those that left out checks


def runs_of(suite: Owner, *, strict: bool = False) -> list[RunFolder]:
    """The newest first. A run too damaged to tell whose it is is left out, or refused if `strict` and it is newer."""
    own: list[RunFolder] = []
    for run in stored_runs(suite.name):
        with suppress(*([] if strict and not own else [InputError])):
            if (owner := read_owner(run)) and suite.owns(owner):
                own.append(run)
    return own


def results_before(suite: Owner, before: RunFolder) -> Iterator[StoredResult]:
    """Of the latest other runs that came to their end, the newest first."""
    whole_runs = 0
    for run in (run for run in runs_of(suite) if run != before and run.id[:15] <= before.id[:15]):
        result = _result_of(run)
        if result and result.ended:
            yield replace(result, run=run.id)
        whole_runs += not (result and result.left_out)
        if whole_runs == LOOK_BACK:
            return


def last_verdicts(
    suite: Owner, cases: Collection[str], *, before: RunFolder, left_out: Mapping[str, Collection[str]] | None = None
) -> dict[str, dict[str, Any]]:
    """Each case's verdict and causes in the newest other run that had it and came to its end.

    Like is held against like: checks that are `left_out` now don't count, nor does a run that left out others.
    """
    found: dict[str, dict[str, Any]] = {}
    for result in results_before(suite, before):
        for case in set(cases) - found.keys():
            if then := _verdict_of(result, case, (left_out or {}).get(case, ())):
                found[case] = {"run": result.run, **then}
        if len(found) == len(cases):
            break
    return found


def _verdict_of(result: StoredResult, case: str, ignored: Collection[str]) -> dict[str, Any] | None:
    verdicts = [each.verdict for each in result.checks if each.case == case and each.check not in ignored]
    if not verdicts or any(check not in ignored for check in result.left_out.get(case, ())):
        return None
    faults = (each for each in result.findings if each.case == case and each.severity == "fault")
    causes = sorted({fault.cause for fault in faults if fault.check not in ignored})
    return {"verdict": worst(verdicts).value, "causes": causes}


def _result_of(run: RunFolder) -> StoredResult | None:
    try:
        return read_result(run.result)
    except InputError:  # an old run's damage must not stop tonight's
        return None


def prune(suite: Owner, keep: int, spare: Collection[Path] = ()) -> list[str]:
    """Cuts all but the newest `keep` runs down to what trends and baselines read, and returns their ids.

    A run that is under way is left alone, and so is one that holds a path of `spare`. Runs that left out checks push
    out no whole one, which may yet be accepted.
    """
    pruned, runs = [], runs_of(suite)
    whole = (run for run in runs if not ((result := _result_of(run)) and result.left_out))
    newest_whole = list(islice(whole, keep))
    for run in runs[keep:]:
        if not _bulk(run) or run in newest_whole or any(path.resolve().is_relative_to(run.root) for path in spare):
            continue
        with _held(run) as is_ours:
            for path in _bulk(run) if is_ours else ():
                shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
        pruned += [run.id] * is_ours
    return pruned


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
