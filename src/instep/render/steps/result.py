"""How the step check ended, as the result that every report is made of."""

import math
from dataclasses import replace

from instep.launch.training import broken, count_ranks
from instep.records.results import CheckResult, Finding, GapMap, Severity, Verdict
from instep.records.setups import Devices
from instep.render.steps import coverage, unchecked
from instep.render.steps.findings import as_finding
from instep.render.steps.places import placed
from instep.render.steps.since_baseline import BASELINE
from instep.stepcheck.diagnosis import Diagnosis
from instep.stepcheck.epoch_ends import in_whole_epochs
from instep.stepcheck.evidence import Evidence
from instep.stepcheck.measure.table import Table
from instep.stepcheck.obstacles import Broken, Obstructed, Stopped, UnevenSteps, Unwatched
from instep.stepcheck.sides import Side


def as_result(ending: Diagnosis | Stopped, ran_on: Devices | None = None, *, stored: str = BASELINE) -> CheckResult:
    """`stored` names the run whose trace was compared with, where there was no reference."""
    result = _diagnosed(ending, stored) if isinstance(ending, Diagnosis) else _stopped(ending)
    if not isinstance(ending, Diagnosis) and any(one.dropped for t in ending.training.traces for one in t.passes):
        result.details.insert(0, "Epochs were shortened to reach their end, so the ranks' counts of steps are lower.")
        for finding in result.findings:
            finding.step = finding.step and in_whole_epochs(finding.step, Side(ending.training.traces))
    if ran_on:
        result.details.append(f"Ran on {ran_on.describe()}.")
    return result


def _diagnosed(diagnosis: Diagnosis, stored: str) -> CheckResult:
    since = None if diagnosis.reference else stored
    findings = [_finding(one, "fault", diagnosis, since) for one in diagnosis.faults]
    findings += [_finding(one, "note", diagnosis, since) for one in (*diagnosis.undecided, *diagnosis.notes)]
    return CheckResult(
        check="steps",
        verdict=diagnosis.verdict,
        summary=_summary(diagnosis, stored),
        findings=findings,
        details=coverage.details(diagnosis),
        unchecked=unchecked.topics(diagnosis) if diagnosis.verdict == Verdict.PASS else [],
        gaps=_gap_map(diagnosis.table),
    )


def _finding(found: Evidence, severity: Severity, diagnosis: Diagnosis, since: str | None) -> Finding:
    finding, place = as_finding(found, severity, diagnosis.table.candidate, since), diagnosis.place_of(found)
    return placed(finding, place, diagnosis.candidate, since) if place else finding


def _summary(diagnosis: Diagnosis, stored: str) -> str:
    candidate, reference, table = diagnosis.candidate, diagnosis.reference, diagnosis.table
    against = stored
    if diagnosis.comparison.is_alone:
        against = "each other"
    elif diagnosis.comparison.not_joined:
        against = "themselves, with the samples dealt another way"
    elif reference:
        other = f"{reference.title} on " * (reference.title != candidate.title)
        against = f"{other}{count_ranks(table.reference.world or reference.ranks)}"
    return f"{candidate.title}: {count_ranks(table.candidate.world or candidate.ranks)} against {against}"


def _gap_map(table: Table) -> GapMap | None:
    if not table.ratios:
        return None
    steps = 1 + max(step for by_step in table.ratios.values() for step in by_step)
    rows = [[by_step.get(step, math.nan) for step in range(steps)] for by_step in table.ratios.values()]
    return GapMap(list(table.ratios), rows)


def _stopped(ending: Stopped) -> CheckResult:
    training, side = ending.training, Side(ending.training.traces)
    match ending:
        case Broken():
            return broken("steps", ending.side, training)
        case UnevenSteps():
            made = ", ".join(f"rank {trace.header.rank} made {len(trace.steps)}" for trace in side.traces)
            message = f"The ranks made different numbers of steps: {made}."
            return broken("steps", "candidate", replace(training, status="diverged", message=message))
        case Obstructed(obstacle=obstacle):
            summary = training.setup.title
            if not isinstance(obstacle, Unwatched):
                summary += f": {count_ranks(side.world or training.setup.ranks)}"
            note = as_finding(obstacle, "note", side)
            return CheckResult(check="steps", verdict=Verdict.INCONCLUSIVE, summary=summary, findings=[note])
