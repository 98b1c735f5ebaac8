"""How fast a training ran, and how sure repeats of it can make us."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import stdtrit

from instep.histories.frame import Floats
from instep.launch import teams
from instep.records.setups import Training
from instep.records.trace import Phase, RankTrace

MIN_TIMED_STEPS = 3
FASTEST = 0.05  # the quantile of a run's step times that gives its pace
ENOUGH_REPEATS = 5
PRIOR_NOISE = 0.03  # counts as one more repeat, so that two or three that agree by luck don't settle anything
LONE_RUN_FACTOR = 2.0  # how far off a single run is taken to be, at most

_FEEDING = Phase.DATA, Phase.BETWEEN_STEPS, Phase.DATA_AND_FORWARD

PhaseSeconds = dict[str, float]  # of a mean step


@dataclass(frozen=True, kw_only=True)
class Timing:
    """One training's steps, without its warm-up, its evaluations, its rests and the pauses between its epochs."""

    seconds: Floats  # of each timed step
    shifts: np.ndarray  # the number of each one's shift; all 0 in a run made alone
    feeding: Floats  # the seconds of each in phases that may wait for data, on the rank where they are most
    unrest: float = 0.0  # the cores that a CPU rank kept busy while it rested
    phases: dict[int, PhaseSeconds]  # by rank
    samples: float  # per timed step, over all ranks; 0 if the probe saw none
    ranks: int
    batch_size: int  # samples per rank in a usual step
    steps_per_epoch: float
    pause: float  # what a change of epoch adds, in seconds
    warmup: int
    inference: float | None = None  # samples per second
    inference_seconds: float = 0.0
    memory: int | None = None

    @property
    def epoch_seconds(self) -> float:
        return float(self.seconds.mean()) * self.steps_per_epoch + self.pause


def timing_of(training: Training, warmup: int | None = None) -> Timing:
    traces = training.traces
    steps = list({step.step: step for step in traces[0].steps}.values()) if traces else []
    samples: dict[int, int] = defaultdict(int)
    for trace in teams.readers(traces):
        for number, count in {step.step: step.samples for step in reversed(trace.steps)}.items():
            samples[number] += count
    warmup = max(1, len(steps) // 10 if warmup is None else warmup)  # the first step has no start
    after_evaluation = {one.first_step for trace in traces[:1] for one in trace.passes if not one.training}
    seconds = np.diff([step.time for step in steps])[warmup - 1 :]
    counts = np.array([samples[step.step] for step in steps[warmup:]], float)
    changes_epoch = np.diff([step.epoch for step in steps])[warmup - 1 :] > 0
    shifts, rests = np.array([step.shift for step in steps[warmup:]], int), [step.rest for step in steps[warmup:]]
    # Both sides work their first shift at once, and the step after a rest waits for the other ranks to wake.
    at_work = (np.diff([step.shift for step in steps])[warmup - 1 :] == 0) & ((shifts > 0) | ~shifts.any())
    timed = at_work & ~changes_epoch & np.array([step.step not in after_evaluation for step in steps[warmup:]], bool)
    pause = 0.0
    if timed.sum() < MIN_TIMED_STEPS:  # with a step or two per epoch, there is nothing else to time
        timed = at_work
    elif changes_epoch.any():
        pause = max(0.0, float(np.median((seconds - rests)[changes_epoch]) - np.median(seconds[timed])))
    world = max([trace.header.world for trace in traces], default=1)
    ranks = training.setup.ranks if training.setup.force_ranks else world
    inference, inference_seconds = _inference(traces)
    numbers = [step.step for step, is_timed in zip(steps[warmup:], timed, strict=True) if is_timed]
    phases = {trace.header.rank: spent for trace in traces if (spent := _phases(trace, numbers))}
    idle = np.zeros(len(numbers))
    feeding = (sum((spent.get(phase, idle) for phase in _FEEDING), idle) for spent in phases.values())
    unrest = ([step.unrest for step in trace.steps if step.rest] for trace in traces if trace.header.device == "cpu")
    return Timing(
        seconds=seconds[timed],
        shifts=shifts[timed],
        feeding=max(feeding, key=np.sum, default=idle),
        unrest=max((statistics.fmean(each) for each in unrest if each), default=0.0),
        phases={rank: {phase: float(each.mean()) for phase, each in spent.items()} for rank, spent in phases.items()},
        samples=float(counts[timed].mean()) if timed.any() else 0.0,
        ranks=ranks,
        batch_size=round(statistics.mode(samples.values()) / ranks) if samples else 0,
        steps_per_epoch=max(Counter(step.epoch for step in steps).values(), default=0),
        pause=pause,
        warmup=warmup,
        inference=inference,
        inference_seconds=inference_seconds,
        memory=max((trace.end.peak_memory for trace in traces if trace.end and trace.end.peak_memory), default=None),
    )


def _phases(trace: RankTrace, numbers: list[int]) -> dict[str, Floats]:
    """The seconds of each of those steps, by phase."""
    places = {number: place for place, number in enumerate(numbers)}
    spent: dict[str, Floats] = defaultdict(lambda: np.zeros(len(numbers)))
    for step in trace.steps:
        for phase, seconds in step.phases.items() if step.step in places else ():
            spent[phase][places[step.step]] += seconds
    if Phase.DATA not in spent and Phase.BETWEEN_STEPS in spent:  # without a loader, that is where batches are made
        spent[Phase.DATA.value] = spent.pop(Phase.BETWEEN_STEPS)
    if Phase.DATA in spent and spent.keys().isdisjoint([Phase.FORWARD, Phase.IN_GRAPH]):
        spent[Phase.DATA_AND_FORWARD.value] = spent.pop(Phase.DATA)
    return dict(spent)


def _inference(traces: Sequence[RankTrace]) -> tuple[float | None, float]:
    """The ranks' median rates added up, without each one's first pass, and the longest time that any spent on them."""
    rates, spent = [], [0.0]
    for trace in traces:
        passes = [(samples, seconds) for samples, seconds in trace.facts.inference if samples and seconds]
        if passes := passes[1:] or passes:
            rates.append(statistics.median(samples / seconds for samples, seconds in passes))
            spent.append(sum(seconds for _, seconds in passes))
    return sum(rates) or None, max(spent)


def _paces(repeats: Sequence[Timing]) -> tuple[Floats, float]:
    """Each repeat's pace, and the factor that makes it the time per step, free of what else the machine was doing.

    Other work only ever adds time, so a run's fastest steps show its own pace. They miss the script's own slow steps,
    such as a stall in every tenth. Repeats tell the two apart, as only the second kind strikes the same steps each
    time. So the pace is scaled by the unevenness that all repeats share. For a single run that gives its mean.
    """
    shared = min(len(repeat.seconds) for repeat in repeats)
    seconds = np.maximum([repeat.seconds[:shared] for repeat in repeats], 1e-9)
    relative = seconds / np.median(seconds, axis=1, keepdims=True)
    profile = np.clip(1.0, relative.min(axis=0), relative.max(axis=0))
    return np.asarray(np.quantile(seconds, FASTEST, axis=1)), float(profile.mean() / np.quantile(profile, FASTEST))


def plain_step_seconds(repeats: Sequence[Timing]) -> Floats:
    return np.array([repeat.seconds.mean() for repeat in repeats])


@dataclass(frozen=True)
class Estimate:
    """A positive figure, with the variance of its logarithm."""

    value: float
    variance: float
    repeats: int
    degrees: int  # of freedom
    least_reach: float  # of its interval, as few repeats may all have met the same disturbance
    doubt: tuple[float, float] = (0.0, 0.0)  # how much further its logarithm may lie below, and above

    @classmethod
    def of_steps(cls, repeats: Sequence[Timing], *, per_epoch: bool = False) -> "Estimate":
        """The time of a step or an epoch. Until there are enough repeats, its unevenness may all be the machine's."""
        paces, unevenness = _paces(repeats)
        seconds = paces * unevenness
        if per_epoch:
            seconds = seconds * repeats[0].steps_per_epoch + [repeat.pause for repeat in repeats]
        doubt = max(0.0, math.log(unevenness)) if len(repeats) < ENOUGH_REPEATS else 0.0
        return replace(cls.of_times(seconds), doubt=(doubt, 0.0))

    @classmethod
    def of_times(cls, seconds: Sequence[float] | Floats) -> "Estimate":
        """The mean of the fastest repeats. It is less sure the more they differ, and the more the others do."""
        logs = np.sort(np.log(seconds))
        fastest = logs[: max(3, math.ceil(len(logs) / 5))]
        variance = (fastest.var() + PRIOR_NOISE**2 / len(fastest)) / len(fastest) + logs.var() / len(logs) ** 2
        least_reach = math.log(LONE_RUN_FACTOR) / len(logs) if len(logs) < ENOUGH_REPEATS else 0.0
        return cls(math.exp(fastest.mean()), float(variance), len(logs), len(fastest) * (len(logs) > 1), least_reach)

    def doubted(self, lower: float, higher: float) -> "Estimate":
        """It may be off by these factors more."""
        return replace(self, doubt=(self.doubt[0] + math.log(lower), self.doubt[1] + math.log(higher)))

    def __truediv__(self, other: "Estimate") -> "Estimate":
        """By one of as many repeats."""
        doubt = self.doubt[0] + other.doubt[1], self.doubt[1] + other.doubt[0]
        return replace(self, value=self.value / other.value, variance=self.variance + other.variance, doubt=doubt)

    def __rtruediv__(self, number: float) -> "Estimate":
        return replace(self, value=number / self.value, doubt=self.doubt[::-1])

    def __mul__(self, number: float) -> "Estimate":
        return replace(self, value=self.value * number)

    @property
    def interval(self) -> tuple[float, float]:
        reach = max(stdtrit(self.degrees, 0.975) * math.sqrt(self.variance) if self.degrees else 0.0, self.least_reach)
        return self.value * math.exp(-reach - self.doubt[0]), self.value * math.exp(reach + self.doubt[1])
