"""From a comparison's evidence to the verdict."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import get_args

from instep.records.results import Stage, Verdict
from instep.records.setups import Setup
from instep.stepcheck import precedence
from instep.stepcheck.comparison import Comparison
from instep.stepcheck.evidence import Evidence
from instep.stepcheck.measure.table import Table
from instep.stepcheck.places.calls import known_place
from instep.stepcheck.places.place import Place
from instep.stepcheck.rules.replay import OfAReplay

_STAGES: tuple[Stage, ...] = get_args(Stage)
_OF_A_STEP = _STAGES[: _STAGES.index("metric")]


@dataclass(frozen=True)
class Diagnosis:
    candidate: Setup
    reference: Setup | None  # None stands for the trace of an accepted run
    comparison: Comparison
    faults: list[Evidence]  # the earliest first
    undecided: list[Evidence]  # none beside a fault
    notes: list[Evidence]
    matched: list[Stage] | None  # in the first fault's step, before it. None if nothing is known to have matched
    places: list[tuple[Evidence, Place]] = field(default_factory=list)

    def place_of(self, found: Evidence) -> Place | None:
        searched = next((place for one, place in self.places if one is found), None)
        return searched or known_place(found, self.table.candidate)

    @property
    def table(self) -> Table:
        return self.comparison.table

    @property
    def verdict(self) -> Verdict:
        return Verdict.FAIL if self.faults else Verdict.INCONCLUSIVE if self.undecided else Verdict.PASS


def diagnose(
    candidate: Setup, reference: Setup | None, comparison: Comparison, *, strict: bool, allow: Collection[str]
) -> Diagnosis:
    def is_fault(one: Evidence) -> bool:
        return one.cause not in allow and (strict or one.weight == "fault")

    found = precedence.without_symptoms(comparison.evidence, comparison.table.candidate, allow)
    decided = [one for one in found if one.weight != "undecided"]
    decided.sort(key=lambda one: (one.step or 0, _STAGES.index(one.stage)))
    faults, notes = [one for one in decided if is_fault(one)], [one for one in decided if not is_fault(one)]
    undecided = [] if faults else [one for one in found if one.weight == "undecided"]
    matched = _matched_before(faults[0], comparison) if faults else None
    return Diagnosis(candidate, reference, comparison, faults, undecided, notes, matched)


def _matched_before(fault: Evidence, comparison: Comparison) -> list[Stage] | None:
    table = comparison.table
    if comparison.has("data-differs") or not table.ratios or (fault.step or 0) >= table.candidate.steps:
        return None
    if table.reference_non_finite:
        return None
    if isinstance(fault, OfAReplay) or any(row.other_samples or row.other_draw for row in table.rows):
        return None
    stage = fault.stage
    if stage == "buffer" and comparison.has("not-finite", "loss-differs", "gradient-differs"):
        stage = "loss"  # a buffer's fault can show in the step's earlier stages too
    return [one for one in _OF_A_STEP[: _STAGES.index(stage)] if one != "loss" or _losses_agree(comparison)]


def _losses_agree(comparison: Comparison) -> bool:
    """Up to the first fault within a step."""
    steps = [
        one.step or 0 for one in comparison.evidence if one.weight == "fault" and one.stage not in ("data", "metric")
    ]
    rows = [row for row in comparison.table.rows if row.gradients and row.step <= min(steps, default=row.step)]
    return all(row.losses and row.losses.agree for row in rows)
