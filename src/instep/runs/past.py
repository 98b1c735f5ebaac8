"""A suite's earlier runs: what they concluded, and when their bulk is removed."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from instep.errors import InputError
from instep.records.results import worst
from instep.records.store import RunFolder
from instep.runs.owners import Owner
from instep.runs.pruning import remove_bulk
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
    runs = runs_of(suite)
    whole = (run for run in runs if not ((result := _result_of(run)) and result.left_out))
    newest_whole = list(islice(whole, keep))
    old = (run for run in runs[keep:] if run not in newest_whole)
    spared = [path.resolve() for path in spare]
    return [run.id for run in old if not any(path.is_relative_to(run.root) for path in spared) and remove_bulk(run)]
