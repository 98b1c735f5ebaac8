"""How fast a training ran, and how sure repeats of it can make us."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from instep.histories.frame import Floats
from instep.setups import Training
from instep.trace import RankTrace

MIN_TIMED_STEPS = 3
CONFIDENCE = 0.95
PRIOR_NOISE = 0.04  # counts as one more repeat, so that two or three that agree by luck don't settle anything
LONE_RUN_FACTOR = 2.0  # how far off a single run is taken to be, at most


@dataclass(frozen=True, kw_only=True)
class Timing:
    """One training's steps, without its warm-up, its evaluations and the pauses between its epochs."""

    seconds: Floats  # of each timed step
    samples: float  # per timed step, over all ranks; 0 if the probe saw none
    ranks: int
    batch_size: int  # samples per rank in a usual step
    steps_per_epoch: float
    pause: float  # what a change of epoch adds, in seconds
    warmup: int
    inference: float | None = None  # samples per second
    inference_seconds: float = 0.0
    memory: int | None = None


def timing_of(training: Training, warmup: int | None = None) -> Timing:
    traces = training.traces
    steps = list({step.step: step for step in traces[0].steps}.values()) if traces else []
    samples: dict[int, int] = defaultdict(int)
    for trace in traces:
        for number, count in {step.step: step.samples for step in reversed(trace.steps)}.items():
            samples[number] += count
    warmup = max(1, len(steps) // 10 if warmup is None else warmup)  # the first step has no start
    after_evaluation = {one.first_step for trace in traces[:1] for one in trace.passes if not one.training}
    seconds = np.diff([step.time for step in steps])[warmup - 1 :]
    counts = np.array([samples[step.step] for step in steps[warmup:]], float)
    turns = np.diff([step.epoch for step in steps])[warmup - 1 :] > 0
    timed = ~turns & np.array([step.step not in after_evaluation for step in steps[warmup:]], bool)
    pause = 0.0
    if timed.sum() < MIN_TIMED_STEPS:  # with a step or two per epoch, there is nothing else to time
        timed[:] = True
    elif turns.any():
        pause = max(0.0, float(np.median(seconds[turns]) - np.median(seconds[timed])))
    world = max([trace.header.world for trace in traces], default=1)
    ranks = training.setup.ranks if training.setup.force_ranks else world
    inference, inference_seconds = _inference(traces)
    return Timing(
        seconds=seconds[timed],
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


def _inference(traces: Sequence[RankTrace]) -> tuple[float | None, float]:
    """The ranks' median rates added up, without each one's first pass, and the longest time that any spent on them."""
    rates, spent = [], [0.0]
    for trace in traces:
        passes = [(samples, seconds) for samples, seconds in trace.facts.get("inference", []) if samples and seconds]
        if passes := passes[1:] or passes:
            rates.append(statistics.median(samples / seconds for samples, seconds in passes))
            spent.append(sum(seconds for _, seconds in passes))
    return sum(rates) or None, max(spent)


def step_seconds(repeats: Sequence[Timing]) -> Floats:
    """Each repeat's time per step, without the machine's hiccups.

    A median ignores a step that another process held up, but also a stall of the script's own in every tenth step.
    Repeats tell them apart, as only the second kind strikes the same steps each time. So each median is scaled by
    how far the steps are from it in all the repeats alike. For a single run that gives its mean.
    """
    medians = np.array([np.median(repeat.seconds) for repeat in repeats])
    shared = min(len(repeat.seconds) for repeat in repeats)
    relative = np.array([repeat.seconds[:shared] for repeat in repeats]) / medians[:, None]
    seconds: Floats = medians * np.clip(1.0, relative.min(axis=0), relative.max(axis=0)).mean()
    return seconds


def plain_step_seconds(repeats: Sequence[Timing]) -> Floats:
    return np.array([repeat.seconds.mean() for repeat in repeats])


@dataclass(frozen=True)
class Interval:
    middle: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float] | Floats) -> "Interval":
        """Yuen's interval for the logarithms' trimmed mean: one wild repeat in five neither moves nor widens it."""
        logs = np.sort(np.log(values))
        trim = len(logs) // 5
        kept = logs[trim : len(logs) - trim]
        if len(logs) == 1:
            reach = math.log(LONE_RUN_FACTOR)
        else:
            squares = np.clip(logs, kept[0], kept[-1]).var() * len(logs) + PRIOR_NOISE**2
            reach = stdtrit(len(kept), (1 + CONFIDENCE) / 2) * math.sqrt(squares) / len(kept)
        return cls(*(math.exp(kept.mean() + way * reach) for way in (0, -1, 1)))
