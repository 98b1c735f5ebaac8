"""How a bisection ended, as a result."""

from dataclasses import asdict, replace
from typing import Any

from instep.bisection.search import Found, NoStandard, Span
from instep.bisection.trials import UNCOMMITTED, State, Trial, Trials, Unfit
from instep.bisection.work_tree import WorkTree
from instep.records.changes import Commit
from instep.records.numbers import counted
from instep.records.results import CheckResult, Finding, Verdict
from instep.render.changes import commit_line, shortened
from instep.render.steps.result import as_result
from instep.render.words import gist
from instep.stepcheck.changes import is_change
from instep.stepcheck.diagnosis import Diagnosis

_LONGEST_REASON = 200
_ONLY_GIT = "Every commit ran with today's packages, data and untracked files, so a change in those doesn't show."


def progress(trial: Trial) -> str:
    """A line for each commit, as soon as it is judged."""
    if trial.commit == trial.against:
        return f"{'good' if trial.state == State.SAME else 'unfit':8} {_line(trial.commit)}"
    return f"{trial.state:8} {_line(trial.commit)}"


def check_of(ending: Found | NoStandard, span: Span, trials: Trials) -> CheckResult:
    """Source lines are read from the work tree, which must hold the commit that has the finding."""
    check = _no_standard(ending.trial) if isinstance(ending, NoStandard) else _found(ending, span)
    skipped = [trial for trial in trials.made if trial.state == State.SKIPPED and trial.commit != span.good]
    details = [*check.details, *shortened([f"Skipped {_name(trial.commit)}: {_reason(trial)}" for trial in skipped])]
    details += [f"Their logs: {trials.folder.root}"] * bool(skipped)
    if trials.unversioned:
        details.append(f"Not in git, so the same at every commit: {', '.join(shortened(sorted(trials.unversioned)))}.")
    details += trials.remarks
    if trials.devices:
        details.append(f"Tried {counted(len(trials.made), 'commit')} on {trials.devices.describe()}.")
    findings = [_in_the_checkout(finding, trials.tree) for finding in check.findings]
    return replace(check, check="bisect", findings=findings, details=details)


def _in_the_checkout(finding: Finding, tree: WorkTree) -> Finding:
    """The work tree will be gone when this is read. The line's number and text stay the commit's."""
    lines = []
    for line in finding.lines:
        place = tree.place_of(line.file)
        shown_as = line.shown_as.removeprefix(f"{tree.top}/")
        lines.append(replace(line, file=str(tree.repository.top / place), shown_as=shown_as) if place else line)
    return replace(finding, lines=lines, source=lines[0].shown_as if lines else None)


def about(ending: Found | NoStandard, span: Span, trials: Trials) -> dict[str, Any]:
    """For the result JSON. The uncommitted changes have no id."""
    found = ending if isinstance(ending, Found) else Found()
    return {
        "good": span.good.id,
        "bad": span.bad.id,
        "commit": _as_json(found.suspects[0]) if _names_one(found, span) else None,
        "suspects": [_as_json(commit) for commit in found.suspects],
        "merges": [_as_json(commit) for commit in found.merges],
        "tried": [{**_as_json(trial.commit), "state": trial.state} for trial in trials.made],
    }


def _as_json(commit: Commit) -> dict[str, str | None]:
    return {"id": None, "author": None, "subject": "uncommitted changes"} if commit == UNCOMMITTED else asdict(commit)


def _name(commit: Commit) -> str:
    return "the uncommitted changes" if commit == UNCOMMITTED else commit.short


def _line(commit: Commit) -> str:
    return _name(commit) if commit == UNCOMMITTED else commit_line(commit)


def _result(trial: Trial) -> CheckResult:
    match trial.ending:
        case Unfit(reason="todays-code", detail=file):
            message = f"The training imports {file} from your checkout, and not from the commit."
            hint = "Import it by its name, or by a path that is relative to the script."
            return _undecided("todays-code", message, hint)
        case Unfit(detail=detail):
            return CheckResult(check="bisect", verdict=Verdict.ERROR, summary=detail)
        case ending:
            return as_result(ending, stored=f"commit {trial.against.short}")


def _reason(trial: Trial) -> str:
    result = _result(trial)
    if result.verdict == Verdict.INCONCLUSIVE and result.findings:
        return result.findings[0].message.partition("\n")[0]
    return gist(result).partition("\n")[0][:_LONGEST_REASON]


def _undecided(cause: str, message: str, hint: str) -> CheckResult:
    return CheckResult(check="bisect", verdict=Verdict.INCONCLUSIVE, summary="", findings=[_note(cause, message, hint)])


def _note(cause: str, message: str, hint: str) -> Finding:
    return Finding(cause=cause, stage="control", severity="note", message=message, hint=hint)


def _as_notes(result: CheckResult) -> list[Finding]:
    return [replace(finding, severity="note") for finding in result.findings]


def _no_standard(trial: Trial) -> CheckResult:
    result, good = _result(trial), f"The good commit {trial.commit.short}"
    if result.verdict == Verdict.ERROR:
        advice = "Give --good a commit that runs with these arguments, and with today's packages and data."
        return replace(result, summary=f"{good} can't run. {result.summary}", details=[advice, *result.details])
    faults = trial.ending.faults if isinstance(trial.ending, Diagnosis) else []
    if any(map(is_change, faults)):
        message = f"Its two trainings differ from each other, first in the stage `{faults[0].stage}`."
        hint = "Seed whatever it draws from the clock or the system: the weights, the order of the samples, noise."
        return replace(_undecided("unrepeatable", message, hint), summary=f"{good} doesn't repeat itself")
    if result.verdict == Verdict.FAIL:
        summary = f"{good} fails the check by itself"
        details = [f"Give --good a commit without that fault{', or pass over it with --allow' * bool(faults)}."]
    else:
        summary, details = f"{good} can't be compared with", result.details
    return CheckResult(
        check="bisect", verdict=Verdict.INCONCLUSIVE, summary=summary, findings=_as_notes(result), details=details
    )


def _names_one(found: Found, span: Span) -> bool:
    return bool(found.change) and len(found.suspects) == 1 and found.suspects[0].id != span.fork


def _found(found: Found, span: Span) -> CheckResult:
    if not found.suspects:
        end = f"{span.bad.short}{' with its uncommitted changes' * span.with_uncommitted}"
        summary = f"The maths is the same at {span.good.short} and at {end}"
        beyond = "Nor does one that takes effect after the compared steps (--steps), or that only costs time."
        return CheckResult(check="bisect", verdict=Verdict.PASS, summary=summary, details=[_ONLY_GIT, beyond])
    if found.change and _names_one(found, span):
        return _culprit(found, found.change)
    findings = _as_notes(_result(found.change)) if found.change else []
    if found.change and found.change.commit.id == span.fork:
        summary = f"{span.good.short} is no ancestor of {span.bad.short}, and where they fork the maths already differs"
        message = f"Their newest common ancestor is {_line(found.change.commit)}."
        note = _note("other-branch", message, f"To search from there, give --good {found.change.commit.short}.")
        return CheckResult(check="bisect", verdict=Verdict.INCONCLUSIVE, summary=summary, findings=[note, *findings])
    first, last = (_name(found.suspects[place]) for place in (0, -1))
    if found.change:
        summary = f"The maths changed in one of {counted(len(found.suspects), 'commit')}, from {first} to {last}"
        message = "All but the last of these commits can't run, or can't be compared."
    else:
        summary = f"The maths is the same before {first}, and nothing from there on can be compared"
        message = "It may have changed in any of these."
    message = "\n".join([message, *shortened([_line(commit) for commit in found.suspects])])
    note = _note("skipped-commits", message, "Read their changes, or give arguments with which they run.")
    return CheckResult(check="bisect", verdict=Verdict.INCONCLUSIVE, summary=summary, findings=[note, *findings])


def _culprit(found: Found, change: Trial) -> CheckResult:
    result = _result(change)
    details = [f"It came in with the merge {commit_line(merge)}." for merge in found.merges]
    if found.branch_unsearched:
        details.append("It is a merge, whose branch could not be searched to the end.")
    summary = f"The maths changed with {'commit ' * (change.commit != UNCOMMITTED)}{_line(change.commit)}"
    return replace(result, summary=summary, details=[*details, *result.details])
