"""A case's full runs: the first pair, further seeds, and repeats until the speed is clear."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import pandas as pd

from instep.gates.baseline import BaselineSource
from instep.gates.full_options import FullOptions
from instep.gates.limits import SpeedLimits
from instep.gates.scorecard import Scorecard
from instep.gates.speed import check_speed, is_unclear
from instep.gates.timing import ENOUGH_REPEATS, Timing, timing_of
from instep.histories.tracks import tracks_of
from instep.histories.training import LOSS, history_of
from instep.launch.pairs import train_reference
from instep.launch.training import Runner
from instep.records.plan import Plan
from instep.records.results import CheckResult, Verdict
from instep.records.setups import Training
from instep.runs.measured import hardware_of

CONFIRMATIONS = 3  # a speed must fail after this many repeats in a row before repeating stops


@dataclass
class Side:
    """The candidate's trainings, or the reference's."""

    name: str
    seeds: list[Training] = field(default_factory=list)
    repeats: list[Training] = field(default_factory=list)  # more of the first seed, for speed
    timings: list[Timing] = field(default_factory=list)  # of the first seed and its repeats


@dataclass
class FullRuns:
    options: FullOptions
    baseline: BaselineSource | None
    candidate: Side = field(default_factory=lambda: Side("candidate"))
    reference: Side = field(default_factory=lambda: Side("reference"))

    @classmethod
    def of(cls, options: FullOptions, candidate: Training, reference: Training | None) -> "FullRuns":
        runs = cls(options, BaselineSource.of(options))
        for side, first in zip(runs.sides, (candidate, reference), strict=True):
            side.seeds += [first] if first else []
            side.timings += [timing_of(first, options.speed.warmup)] if first and options.speed else []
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


def repeat(runner: Runner, runs: FullRuns) -> FullRuns:
    """Adds to the first pair. It stops at the first training that breaks."""
    options = runs.options
    for seed in options.seeds[1:] if options.accuracy else ():  # only accuracy looks at further seeds
        if not runs.ok:
            break
        ours = runner.train(f"candidate-seed-{seed}", replace(runs.candidate.seeds[0].setup, seed=seed))
        runs.candidate.seeds.append(ours)
        if ours.ok and runs.reference.seeds and options.uses_reference("accuracy"):
            setup = replace(runs.reference.seeds[0].setup, seed=seed)
            runs.reference.seeds.append(train_reference(runner, setup, ours, f"reference-seed-{seed}"))
    if options.speed:
        _repeat_for_speed(runner, runs, options.speed)
    return runs


def _repeat_for_speed(runner: Runner, runs: FullRuns, limits: SpeedLimits) -> None:
    first = runs.candidate.seeds[0]
    if not runs.ok or not_finite(history_of(first)):
        return
    again_alone = partial(runner.train, setup=first.setup, plan=Plan(is_followed=False))
    work: list[tuple[Side, Callable[[str], Training]]] = [(runs.candidate, again_alone)]
    if limits.needs_reference:
        work.append((runs.reference, partial(train_reference, runner, runs.reference.seeds[0].setup, first)))
    end = time.monotonic() + limits.budget
    cost = sum(side.seeds[0].seconds for side, _ in work)
    failures = 0
    while (done := len(runs.candidate.timings)) < limits.max_repeats and time.monotonic() + cost <= end:
        result = judge_speed(runs)
        failures = failures + 1 if result.verdict == Verdict.FAIL else 0
        may_be_accepted = any(finding.cause in ("no-baseline", "improved") for finding in result.findings)
        if not (is_unclear(result) or 0 < failures < CONFIRMATIONS or (may_be_accepted and done < ENOUGH_REPEATS)):
            return
        work.reverse()  # so that a machine that drifts favours neither side
        for side, start in work:
            again = start(f"{side.name}-repeat-{done}")
            side.repeats.append(again)
            if not again.ok:
                return
            side.timings.append(timing_of(again, limits.warmup))


def not_finite(history: pd.DataFrame, check: str = "") -> CheckResult | None:
    """A training whose loss is NaN passes nothing, whatever the check looks at."""
    card = Scorecard(check)
    tracks = tracks_of([history[history["metric"] == LOSS]])
    return card.result() if tracks and card.sound(LOSS, tracks, "candidate") is None else None


def judge_speed(runs: FullRuns) -> CheckResult:
    limits, ours, theirs = runs.options.speed, runs.candidate.timings, runs.reference.timings
    assert limits is not None
    return check_speed(limits, ours, theirs, runs.baseline.speed(runs.hardware, ours[0]) if runs.baseline else None)
