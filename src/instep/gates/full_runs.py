"""A case's full runs, in three phases: train them, collect their histories, and judge those."""

import io
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from instep.errors import InputError
from instep.gates.accuracy import check_accuracy
from instep.gates.baseline import Gate
from instep.gates.full_options import FullOptions
from instep.gates.limits import SpeedLimits
from instep.gates.parity import check_parity
from instep.gates.scorecard import Scorecard
from instep.gates.speed import check_speed, inference_throughput, is_unclear, plain_throughputs, throughput
from instep.gates.timing import ENOUGH_REPEATS, MIN_TIMED_STEPS, Timing, timing_of
from instep.histories import read
from instep.histories.frame import COLUMNS
from instep.histories.names import is_setting, measures_machine
from instep.histories.tracks import Counterpart, tracks_of
from instep.histories.training import LOSS, history_of, written_history
from instep.launch.pairs import differs_by_design, train_reference
from instep.launch.training import Runner, broken
from instep.records.folders import write_whole
from instep.records.results import CheckResult, Verdict
from instep.records.setups import Setup, Training
from instep.records.store import CaseFolder
from instep.runs.measured import Measured, hardware_of

Train = Callable[[str, Callable[[], Training]], Training]

CONFIRMATIONS = 3  # a speed must fail after this many repeats in a row before repeating stops


def call_directly(name: str, work: Callable[[], Training]) -> Training:
    return work()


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
    gate: Gate | None
    candidate: Side = field(default_factory=lambda: Side("candidate"))
    reference: Side = field(default_factory=lambda: Side("reference"))

    @property
    def sides(self) -> tuple[Side, Side]:
        return self.candidate, self.reference

    @property
    def trainings(self) -> list[Training]:
        return [training for side in self.sides for training in (*side.seeds, *side.repeats)]

    @property
    def hardware(self) -> str:
        return hardware_of(self.candidate.seeds[0].devices)


@dataclass
class Collected:
    runs: FullRuns
    frame: pd.DataFrame
    seeds: dict[str, list[pd.DataFrame]]  # by side
    unread: dict[str, str]  # by side: why the history that the case names could not be read


def check_baseline_readable(options: FullOptions) -> None:
    Gate.of(options)


def train_full(
    runner: Runner, candidate: Setup, reference: Setup | None, options: FullOptions, train: Train = call_directly
) -> FullRuns:
    """Trains the pair once per seed, then again until its speed is clear. It stops at the first that breaks."""
    runs = FullRuns(options, Gate.of(options))
    for place, seed in enumerate(options.seeds or [candidate.seed]):
        suffix = f"-seed-{seed}" if place else ""
        ours = train(name := f"candidate{suffix}", partial(runner.train, name, replace(candidate, seed=seed)))
        runs.candidate.seeds.append(ours)
        if ours.ok and reference and _uses_reference(options, "accuracy" if place else None):
            work = partial(train_reference, runner, replace(reference, seed=seed), ours, name := f"reference{suffix}")
            runs.reference.seeds.append(train(name, work))
        # Only accuracy looks at further seeds.
        if options.accuracy is None or not all(training.ok for training in runs.trainings):
            break
    if options.speed:
        for side in runs.sides:
            side.timings += [timing_of(first, options.speed.warmup) for first in side.seeds[:1]]
        _repeat_for_speed(runner, runs, options.speed, train)
    return runs


def _uses_reference(options: FullOptions, check: str | None) -> bool:
    """Whether that check, or any, compares with the reference."""
    uses = {
        "parity": any(tolerance.against != "baseline" for tolerance in (options.parity or {}).values()),
        "accuracy": any(limit.relative and limit.against != "baseline" for limit in (options.accuracy or {}).values()),
        "speed": bool(options.speed and options.speed.needs_reference),
        "outputs": options.compares_outputs,
    }
    return uses[check] if check else any(uses.values())


def _repeat_for_speed(runner: Runner, runs: FullRuns, limits: SpeedLimits, train: Train) -> None:
    first = runs.candidate.seeds[0]
    if not all(training.ok for training in runs.trainings) or _not_finite(history_of(first)):
        return
    work: list[tuple[Side, Callable[[str], Training]]] = [(runs.candidate, partial(runner.train, setup=first.setup))]
    if limits.needs_reference:
        work.append((runs.reference, partial(train_reference, runner, runs.reference.seeds[0].setup, first)))
    end = time.monotonic() + limits.budget
    cost = sum(side.seeds[0].seconds for side, _ in work)
    failures = 0
    while (done := len(runs.candidate.timings)) < limits.max_repeats and time.monotonic() + cost <= end:
        result = _judge_speed(runs)
        failures = failures + 1 if result.verdict == Verdict.FAIL else 0
        may_be_accepted = any(finding.cause in ("no-baseline", "improved") for finding in result.findings)
        if not (is_unclear(result) or 0 < failures < CONFIRMATIONS or (may_be_accepted and done < ENOUGH_REPEATS)):
            return
        work.reverse()  # so that a machine that drifts favours neither side
        for side, start in work:
            again = train(name := f"{side.name}-repeat-{done}", partial(start, name))
            side.repeats.append(again)
            if not again.ok:
                return
            side.timings.append(timing_of(again, limits.warmup))


def collect(runs: FullRuns, folder: CaseFolder) -> Collected:
    seeds: dict[str, list[pd.DataFrame]] = {side.name: [] for side in runs.sides}
    unread: dict[str, str] = {}
    for side in runs.sides:
        for place, training in enumerate(side.seeds):
            written = None
            try:
                if (history := runs.options.history) and training.ok:
                    written = written_history(training, history.path, history.pattern)
            except InputError as error:
                unread.setdefault(side.name, str(error))
            name = f"{side.name}-seed-{training.setup.seed}" if place else side.name
            seeds[side.name].append(history_of(training, written).assign(run=name)[[*COLUMNS, "source", "label"]])
    frame = pd.concat([*seeds["candidate"], *seeds["reference"]], ignore_index=True)
    frame.attrs = {"version": read.FORMAT, "format": "a history of instep", "notes": [], "latest": "candidate"}
    frame.to_parquet(stored := io.BytesIO())
    write_whole(folder.history, stored.getvalue())
    if all(training.ok for training in runs.candidate.seeds):
        _measured(runs, seeds["candidate"]).write(folder.measured)
    return Collected(runs, frame, seeds, unread)


def _measured(runs: FullRuns, seeds: list[pd.DataFrame]) -> Measured:
    finals = {
        metric: float(np.mean(track.finals)) if np.isfinite(track.values).all() else None
        for metric, track in tracks_of(seeds).items()
        if not (measures_machine(metric) or is_setting(metric))
    }
    first = runs.candidate.seeds[0]
    return Measured(
        case=runs.options.case,
        baseline=str(runs.gate.path) if runs.gate else None,
        hardware=runs.hardware,
        versions=first.traces[0].header.versions if first.traces else {},
        seeds=[training.setup.seed for training in runs.candidate.seeds],
        finals=finals,
        # Without a speed check, other cases may have been training beside this one.
        speed=_speed_figures(runs.candidate.timings) if runs.options.speed else {},
    )


def _speed_figures(timings: list[Timing]) -> dict[str, Any]:
    if not timings or min(len(timing.seconds) for timing in timings) < MIN_TIMED_STEPS:
        return {}
    inference, memory = inference_throughput(timings), [timing.memory for timing in timings if timing.memory]
    return {
        "ranks": timings[0].ranks,
        "batch_size": timings[0].batch_size,
        "throughput": float(f"{throughput(timings).value:.5g}"),
        "plain_throughput": float(f"{np.median(plain_throughputs(timings)):.5g}"),
        "inference": float(f"{inference.value:.5g}") if inference else None,
        "memory": int(np.median(memory)) if memory else None,
        "repeats": len(timings),
    }


def judge(collected: Collected, check: str) -> CheckResult:
    runs, options = collected.runs, collected.runs.options
    for side in runs.sides if _uses_reference(options, check) else [runs.candidate]:
        for training in (*side.seeds, *(side.repeats if check == "speed" else ())):
            if not training.ok:
                return broken(check, side.name, training)
        if side.name in collected.unread and check != "speed":
            summary = f"The {side.name}'s history could not be read. {collected.unread[side.name]}"
            return CheckResult(check=check, verdict=Verdict.ERROR, summary=summary)
    if failure := next(filter(None, (_not_finite(seed, check) for seed in collected.seeds["candidate"])), None):
        return failure
    if check == "speed":
        return _judge_speed(runs)
    if check == "accuracy":
        if len(runs.candidate.seeds) < len(options.seeds):
            return broken(check, "reference", runs.reference.seeds[-1])
        sides = _counterparts(collected, seeds=None)
        return check_accuracy(options.accuracy or {}, tracks_of(collected.seeds["candidate"]), sides)
    sides = _counterparts(collected, seeds=1)
    if "reference" not in sides:
        return check_parity(options.parity or {}, sides)
    ours, theirs = runs.candidate.seeds[0], runs.reference.seeds[0]
    same_ranks = ours.setup.ranks == theirs.setup.ranks
    return check_parity(options.parity or {}, sides, same_ranks=same_ranks, by_design=differs_by_design(ours, theirs))


def _not_finite(history: pd.DataFrame, check: str = "") -> CheckResult | None:
    """A training whose loss is NaN passes nothing, whatever the check looks at."""
    card = Scorecard(check)
    tracks = tracks_of([history[history["metric"] == LOSS]])
    return card.result() if tracks and card.sound(LOSS, tracks, "candidate") is None else None


def _counterparts(collected: Collected, seeds: int | None) -> dict[str, Counterpart]:
    ours, theirs = collected.seeds["candidate"], collected.seeds["reference"]
    sides = {}
    if theirs:
        sides["reference"] = Counterpart("reference", tracks_of(theirs[:seeds]), tracks_of(ours[:seeds]))
    if gate := collected.runs.gate:
        sides["baseline"] = gate.curves(ours)
    return sides


def _judge_speed(runs: FullRuns) -> CheckResult:
    limits, ours, theirs = runs.options.speed, runs.candidate.timings, runs.reference.timings
    assert limits is not None
    return check_speed(limits, ours, theirs, runs.gate.speed(runs.hardware, ours[0]) if runs.gate else None)
