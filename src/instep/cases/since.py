"""What has changed since a failing case's last good run: commits, files and packages."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace

from instep.cases import provenance
from instep.cases.bisect_command import bisect_command
from instep.cases.outcomes import Outcome
from instep.cases.run import Run
from instep.errors import InputError
from instep.gates.baseline import BaselineSource
from instep.records.changes import ChangedFile, ChangedPackage, Changes, GoodRun
from instep.records.results import CheckResult, Verdict
from instep.render.words import EXPECTED_FAILURE
from instep.runs import past
from instep.runs.repository import GitError, Repository, with_parents
from instep.runs.stored_files import StoredResult
from instep.suite.cases import Case

MOST_LISTED = 50  # commits, and files that the training isn't known to use
_OF_THE_MATHS = ("steps", "parity", "accuracy")
_WITH_A_BASELINE = (*_OF_THE_MATHS, "speed")

Versions = Mapping[str, str]


def explain_regression(run: Run, case: Case, outcome: Outcome, imported: Collection[str]) -> None:
    """Puts the changes on the first check that may have failed against the case's baseline."""
    failed = [check for check in outcome.checks if check.check in _WITH_A_BASELINE and _has_regressed(check)]
    if not (failed and case.full.baseline and (last := _last_good(run, case, {check.check for check in failed}))):
        return
    good, versions = last
    now = outcome.about.get("versions", {}).get("candidate", {})
    changes = Changes(since=good, imports_seen=bool(imported), packages=_packages(versions, now))
    repository, head = Repository.around(run.suite.path.parent), run.about["commit"]
    if not (repository and head):
        changes.untold = "no-repository"
    elif not good.commit:
        changes.untold = "no-commit-recorded"
    else:
        try:
            changes = _with_history(changes, repository, good.commit, head, case, imported)
        except GitError:  # as in a shallow clone
            changes.untold = "commit-unknown"
        if any(check.check in _OF_THE_MATHS for check in failed) and (changes.files or changes.other_files):
            bad = None if run.about["uncommitted_changes"] else head
            changes.bisect = bisect_command(run.suite, case, good.commit, bad)
    failed[0].changes = case.concealer.record(changes)


def _has_regressed(check: CheckResult) -> bool:
    """Other samples than the baseline's leave the step check undecided, and are a change all the same."""
    has_other_samples = any(finding.cause == "data-differs" for finding in check.findings)
    return check.verdict == Verdict.FAIL or (check.verdict == Verdict.INCONCLUSIVE and has_other_samples)


def _last_good(run: Run, case: Case, checks: set[str]) -> tuple[GoodRun, Versions] | None:
    """The newest run since the baseline in which those checks passed, or else the baseline's own."""
    source = None
    with suppress(InputError):  # it was read before, and the checks have their verdicts
        source = BaselineSource.of(case.full)
    if source is None or source.absent:
        return None
    origin = source.own.origin if source.own else None
    for result in past.results_before(run.suite.owner, run.folder):
        if origin and (result.run == origin.run or result.started < origin.started):
            break
        if _passed(result, case.name, checks):
            good = GoodRun(
                run=result.run, is_baseline=False, commit=result.commit, uncommitted_changes=result.uncommitted_changes
            )
            return good, next(one for one in result.cases if one.name == case.name).versions.get("candidate", {})
    if origin is None:
        return None
    good = GoodRun(
        run=origin.run, is_baseline=True, commit=origin.commit, uncommitted_changes=origin.uncommitted_changes
    )
    return good, origin.versions


def _passed(result: StoredResult, case: str, checks: set[str]) -> bool:
    passed = {check.check for check in result.checks if check.case == case and check.verdict == Verdict.PASS}
    causes = {finding.cause for finding in result.findings if finding.case == case}
    return checks <= passed and causes.isdisjoint((EXPECTED_FAILURE, "no-baseline"))


def _packages(was: Versions, now: Versions) -> list[ChangedPackage] | None:
    """One that only either run lists may have been installed all along, and imported a moment later."""
    if not (was and now):
        return None
    return [ChangedPackage(name, was[name], now[name]) for name in now if was.get(name, now[name]) != now[name]]


def _with_history(
    changes: Changes, repository: Repository, good: str, head: str, case: Case, imported: Collection[str]
) -> Changes:
    if (then := repository.commit(good)) is None:
        raise GitError(f"There is no commit {good}.")
    uncommitted, tracked = set(repository.uncommitted()), set(repository.tracked())
    changed = {*repository.changed_between(then.id, head), *uncommitted}
    named = (str(path.resolve()) for path in provenance.files_named_by(case.candidate))
    used = {place for path in (*imported, *named) if (place := repository.place_of(path))}
    own = changed & {entry for place in used for entry in with_parents(place)}
    files, others = ([ChangedFile(one, one in uncommitted) for one in sorted(part)] for part in (own, changed - own))
    places = (repository.place_of(path) or path for path in imported)
    return replace(
        changes,
        commits=repository.log(f"{then.id}..{head}", MOST_LISTED),
        commit_count=repository.count(f"{then.id}..{head}"),
        commits_lost=repository.count(f"{head}..{then.id}"),
        files=files,
        other_files=others[:MOST_LISTED],
        other_file_count=len(others),
        unversioned=sorted(place for place in places if tracked.isdisjoint(with_parents(place))),
    )
