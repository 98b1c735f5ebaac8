"""How much longer the candidate's step takes than the reference's, and how sure pairs of runs can make us."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np

from instep.gates.timing import ENOUGH_REPEATS, MIN_TIMED_STEPS, Estimate, Timing, plain_step_seconds
from instep.histories.frame import Floats

LUCK_OF_A_LAUNCH = 0.02  # by which two launches of a pair are taken to differ, until they show how much they do
PRIOR_PAIRS = 3  # the weight of that belief
LONE_PAIR_FACTOR = 1.25
STEADY = 0.02  # the quarters of two runs made one after the other agree on their ratio within this
FEWEST_STEADY_PAIRS = 3  # as two may have had the same luck
MOST_FLATTERY = 0.02  # of a step
MOST_UNREST = 0.2  # cores


class Pair(NamedTuple):
    ours: Timing
    theirs: Timing


@dataclass(frozen=True)
class Ratios:
    step: Estimate
    epoch: Estimate
    their_step: float  # seconds
    their_epoch: float
    pairs: Sequence[Pair]  # that all these are from
    plain: Floats | None = None  # each pair's, if `step` leaves out stalls that the repeats don't share


def ratios_of(alone: Sequence[Pair], in_shifts: Sequence[Pair], crowding: float) -> Ratios:
    """Means will do where both sides met the same machine: because they took turns on it, or because it was steady."""
    if in_shifts:
        return _of_means(in_shifts, [_variance(pair, lambda timing: timing.shifts) for pair in in_shifts])
    drifts = [4 * _variance(pair, _quarters) for pair in alone]  # a drift doesn't average out
    if len(alone) >= FEWEST_STEADY_PAIRS and max(drifts) < STEADY**2:
        return _of_means(alone, drifts)
    ours, theirs = zip(*alone, strict=True)
    step, epoch = (
        Estimate.of_steps(ours, per_epoch=per_epoch) / Estimate.of_steps(theirs, per_epoch=per_epoch)
        for per_epoch in (False, True)
    )
    if len(alone) < ENOUGH_REPEATS:  # other programs may have held up one side alone
        step, epoch = (ratio.doubted(crowding, crowding) for ratio in (step, epoch))
    usual = Estimate.of_steps(theirs).value, Estimate.of_steps(theirs, per_epoch=True).value
    return Ratios(step, epoch, *usual, alone, plain_step_seconds(ours) / plain_step_seconds(theirs))


def why_turns_mislead(alone: Pair, in_shifts: Pair, crowding: float) -> str:
    """What goes on in a rest is missing from that side's steps, and may be charged to the other's."""
    if min(len(timing.seconds) for timing in in_shifts) < MIN_TIMED_STEPS:
        return "too few steps were left to time"
    if any(map(_is_fed_sooner, alone, in_shifts)):
        return "rests may let a slow loader catch up"
    if max(timing.unrest for timing in in_shifts) > MOST_UNREST:
        return "a thread goes on working while its side rests"
    lows, highs = zip(*(ratios_of([alone], pairs, crowding).step.interval for pairs in ([], [in_shifts])), strict=True)
    return "they compare otherwise in turns than alone" if max(lows) > min(highs) else ""


def _is_fed_sooner(alone: Timing, in_shifts: Timing) -> bool:
    before, now = (timing.feeding / timing.seconds.mean() for timing in (alone, in_shifts))
    before = np.sort(before)[:-1]  # one long wait may be the machine's doing
    # The noise is that of the run in shifts, as a slow loader's waits come in bursts that would pass for noise.
    error = now.std() * math.sqrt(1 / len(before) + 1 / len(now))
    return bool(before.mean() - now.mean() > MOST_FLATTERY + 2 * error)


def _of_means(pairs: Sequence[Pair], variances: list[float]) -> Ratios:
    steps = [ours.seconds.mean() / theirs.seconds.mean() for ours, theirs in pairs]
    epochs = [ours.epoch_seconds / theirs.epoch_seconds for ours, theirs in pairs]
    usual = fmean(pair.theirs.seconds.mean() for pair in pairs), fmean(pair.theirs.epoch_seconds for pair in pairs)
    return Ratios(_pooled(steps, variances), _pooled(epochs, variances), *usual, pairs)


def _pooled(ratios: list[float], variances: list[float]) -> Estimate:
    logs, within, count = np.log(ratios), float(np.mean(variances)), len(ratios)
    degrees = PRIOR_PAIRS + count - 1
    seen = (PRIOR_PAIRS * (within + LUCK_OF_A_LAUNCH**2) + count * float(logs.var())) / degrees
    least_reach = math.log(LONE_PAIR_FACTOR) if count == 1 else 0.0
    return Estimate(math.exp(logs.mean()), max(seen, within) / count, count, degrees, least_reach)


def _variance(pair: Pair, blocks_of: Callable[[Timing], np.ndarray]) -> float:
    """Of the logarithm of a pair's ratio. What slows the same block on both sides cancels."""
    count = 1 + max(blocks_of(timing).max() for timing in pair)
    ours, theirs = (
        np.bincount(blocks_of(timing), timing.seconds - timing.seconds.mean(), count) / timing.seconds.sum()
        for timing in pair
    )
    used = len(np.unique(blocks_of(pair.ours)))
    return float(((ours - theirs) ** 2).sum() * used / max(1, used - 1))


def _quarters(timing: Timing) -> np.ndarray:
    return np.arange(len(timing.seconds)) * 4 // len(timing.seconds)
