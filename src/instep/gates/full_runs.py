"""A case's full runs: the first pair, further seeds, and repeats until the speed is clear."""

import time
from dataclasses import dataclass, field, replace

import pandas as pd

from instep.gates.baseline import BaselineSource
from instep.gates.full_options import FullOptions
from instep.gates.limits import SpeedLimits
from instep.gates.ratios import Pair, is_flattered
from instep.gates.scorecard import Scorecard
from instep.gates.speed import COMPARISONS, NOISY, Timings, check_speed, is_unclear
from instep.gates.timing import ENOUGH_REPEATS, MIN_TIMED_STEPS, timing_of
from instep.histories.tracks import tracks_of
from instep.histories.training import LOSS, history_of
from instep.launch import repeats
from instep.launch.pairs import train_reference
from instep.launch.training import Runner
from instep.records.results import CheckResult, Verdict
from instep.records.setups import Training
from instep.runs.measured import hardware_of

# A speed must fail after this many repeats in a row before repeating stops.
CONFIRMATIONS, CONFIRMATIONS_IN_SHIFTS = 3, 2
# A shift is short beside the machine's changes of mood, and long beside the step that each rest costs.
SHIFT_STEPS, SHIFT_SECONDS = 8, 0.08
FEWEST_SHIFTS, SHORTEST_SHIFT = 6, 3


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
    if not runs.ok or not_finite(history_of(runs.candidate.seeds[0])):
        return
    timings, sides = runs.timings, runs.sides[: 1 + limits.needs_reference]
    firsts = [side.seeds[0] for side in sides]
    can_take_turns = limits.needs_reference and _count_shifts(runs) > 0 and repeats.fit_together(runner, firsts)
    last_start = time.monotonic() + limits.budget - sum(first.seconds for first in firsts)
    failures = 0
    for done in range(1, limits.max_repeats + 1):
        timings.crowdings.append(runner.allocation.crowding())
        result = judge_speed(runs)
        failures = failures + 1 if result.verdict == Verdict.FAIL else 0
        is_unconfirmed = 0 < failures < (CONFIRMATIONS_IN_SHIFTS if timings.in_shifts else CONFIRMATIONS)
        may_be_accepted = any(finding.cause in ("no-baseline", "improved") for finding in result.findings)
        is_open = is_unclear(result) or is_unconfirmed or (may_be_accepted and len(timings.ours) < ENOUGH_REPEATS)
        if not (is_open and runs.ok) or done == limits.max_repeats or time.monotonic() > last_start:
            return
        # Each side goes first every other time, so that a machine that drifts favours neither.
        named = {f"{side.name}-repeat-{done}": side for side in sides[:: (-1) ** done]}
        if can_take_turns and _turns_would_help(result):
            if obstacle := _repeat_in_shifts(runner, runs, limits, named):
                runner.remark(f"The sides could not take turns, as {obstacle}. Their speeds were measured apart.")
                can_take_turns, timings.in_shifts, failures = False, [], 0
        else:
            _repeat_alone(runner, runs, limits, named)


def _turns_would_help(result: CheckResult) -> bool:
    """Not with a throughput, which only runs that are made alone can settle."""
    faults = [finding for finding in result.findings if finding.severity == "fault"]
    at_issue = faults or [finding for finding in result.findings if finding.cause == NOISY]
    return any(finding.metric in COMPARISONS for finding in at_issue)


def _count_shifts(runs: FullRuns) -> float:
    """For each side. Too few are none."""
    firsts = runs.timings.ours[0], runs.timings.theirs[0]
    steps, seconds = min(len(first.seconds) for first in firsts), min(first.seconds.sum() for first in firsts)
    if steps < FEWEST_SHIFTS * SHORTEST_SHIFT:
        return 0
    return float(max(FEWEST_SHIFTS, min(steps / SHIFT_STEPS, seconds / SHIFT_SECONDS)))


def _repeat_in_shifts(runner: Runner, runs: FullRuns, limits: SpeedLimits, named: dict[str, Side]) -> str:
    """Returns what speaks against such repeats. A script that ran alone is not to blame if they break."""
    # Each repeat rests at other steps, as the one after a rest is not timed.
    count = _count_shifts(runs) * (1 + (len(runs.timings.in_shifts) + 1) * 0.618 % 1 / 5)
    if not (pair := repeats.in_shifts(runner, {name: side.seeds[0] for name, side in named.items()}, count)):
        return "they don't run side by side"
    for name, side in named.items():
        side.repeats.append(pair[name])
    timed = Pair(*(timing_of(side.repeats[-1], limits.warmup) for side in runs.sides))
    if min(len(timing.seconds) for timing in timed) < MIN_TIMED_STEPS:
        return "too few steps were left to time"
    if is_flattered(runs.timings.ours[0], timed.ours) or is_flattered(runs.timings.theirs[0], timed.theirs):
        return "a rest lets a slow loader catch up"
    runs.timings.in_shifts.append(timed)
    return ""


def _repeat_alone(runner: Runner, runs: FullRuns, limits: SpeedLimits, named: dict[str, Side]) -> None:
    for name, side in named.items():
        side.repeats.append(repeats.alone(runner, name, side.seeds[0]))
        if not runs.ok:
            return
    for side, timed in zip(runs.sides[: len(named)], (runs.timings.ours, runs.timings.theirs), strict=False):
        timed.append(timing_of(side.repeats[-1], limits.warmup))


def not_finite(history: pd.DataFrame, check: str = "") -> CheckResult | None:
    """A training whose loss is NaN passes nothing, whatever the check looks at."""
    card = Scorecard(check)
    tracks = tracks_of([history[history["metric"] == LOSS]])
    return card.result() if tracks and card.sound(LOSS, tracks, "candidate") is None else None


def judge_speed(runs: FullRuns) -> CheckResult:
    limits, first = runs.options.speed, runs.timings.ours[0]
    assert limits is not None
    return check_speed(limits, runs.timings, runs.baseline.speed(runs.hardware, first) if runs.baseline else None)
