"""A case's full runs: the first pair, further seeds, and repeats for speed."""

from dataclasses import dataclass, field

import pandas as pd

from instep.gates.baseline import BaselineSource
from instep.gates.full_options import FullOptions
from instep.gates.scorecard import Scorecard
from instep.gates.speed import Timings, check_speed
from instep.gates.timing import timing_of
from instep.histories.tracks import tracks_of
from instep.histories.training import LOSS
from instep.records.results import CheckResult
from instep.records.setups import Training
from instep.runs.measured import hardware_of


@dataclass
class Side:
    """The candidate's trainings, or the reference's."""

    name: str
    seeds: list[Training] = field(default_factory=list)
    repeats: list[Training] = field(default_factory=list)  # more of the first seed, for speed


@dataclass
class FullRuns:
    options: FullOptions
    baseline: BaselineSource | None
    candidate: Side = field(default_factory=lambda: Side("candidate"))
    reference: Side = field(default_factory=lambda: Side("reference"))
    timings: Timings = field(default_factory=Timings)  # of the first seed and its repeats

    @classmethod
    def of(cls, options: FullOptions, candidate: Training, reference: Training | None) -> "FullRuns":
        runs = cls(options, BaselineSource.of(options))
        timings = runs.timings.ours, runs.timings.theirs
        for side, timed, first in zip(runs.sides, timings, (candidate, reference), strict=True):
            side.seeds += [first] if first else []
            timed += [timing_of(first, options.speed.warmup)] if first and options.speed else []
        return runs

    @property
    def ok(self) -> bool:
        return all(training.ok for training in self.trainings)

    @property
    def sides(self) -> tuple[Side, Side]:
        return self.candidate, self.reference

    @property
    def trainings(self) -> list[Training]:
        return [training for side in self.sides for training in (*side.seeds, *side.repeats)]

    @property
    def hardware(self) -> str:
        return hardware_of(self.candidate.seeds[0].devices)


def not_finite(history: pd.DataFrame, check: str = "") -> CheckResult | None:
    """A training whose loss is NaN passes nothing, whatever the check looks at."""
    card = Scorecard(check)
    tracks = tracks_of([history[history["metric"] == LOSS]])
    return card.result() if tracks and card.sound(LOSS, tracks, "candidate") is None else None


def judge_speed(runs: FullRuns) -> CheckResult:
    limits, first = runs.options.speed, runs.timings.ours[0]
    assert limits is not None
    return check_speed(limits, runs.timings, runs.baseline.speed(runs.hardware, first) if runs.baseline else None)
