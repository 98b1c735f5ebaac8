"""The learning rates: between the ranks, and against the reference's."""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from instep.records.trace import PLATEAU, SCHEDULE_STEPS, Step
from instep.stepcheck.sides import Side, batch_ratio

_OF_A_RATE = 1e-5
_OF_THE_PEAK = 0.01  # beyond the budget, where the schedules are read at few steps
_MOST_SLACK = 0.05  # of a schedule's length


@dataclass(frozen=True)
class RatesApart:
    step: int
    ranks: list[int]  # that differ from rank 0
    rates: list[float]  # of the first of them
    on_rank_0: list[float]


@dataclass(frozen=True)
class InputsApart:
    """The ranks give a scheduler different values to decide on."""

    step: int
    ranks: list[int]  # that differ from rank 0
    scheduler: str
    value: float  # on the first of them
    on_rank_0: float


@dataclass(frozen=True)
class RateGap:
    step: int
    candidate: float
    reference: float
    factor: float  # that lay between them until then
    advances: tuple[int, int] | None = None  # how often each side's scheduler was stepped by then, if that is known

    @property
    def is_stepped_otherwise(self) -> bool:
        return self.advances is not None and self.advances[0] != self.advances[1]


@dataclass(frozen=True)
class RateFactor:
    """The rates differ by a constant factor."""

    step: int
    value: float
    by_a_rule: bool  # it is the ratio of the ranks or of the batches, or its root


@dataclass(frozen=True)
class Rates:
    apart: RatesApart | InputsApart | None = None
    gap: RateGap | None = None
    by_samples: bool = False  # the gap closes if a schedule counts samples, of which the reference takes fewer a step
    factor: RateFactor | None = None
    parted_at: int | None = None  # the first step with another ratio between the sides' rates
    foretold: bool = False  # the schedules were compared beyond the budget


def compare_rates(candidate: Side, reference: Side) -> Rates:
    if not candidate.records:
        return Rates()
    if apart := _rates_apart(candidate):
        return Rates(apart, parted_at=apart.step)
    curves, ratio = _curves(candidate, reference), batch_ratio(candidate, reference)
    # Where a schedule is sized by the epoch, a batch more or less at its end is no difference.
    length = next((one.length for one in candidate.traces[0].passes if one.training and one.length), None)
    slack = min(_MOST_SLACK, 2 / length) if length and candidate.world != reference.world else 0.0

    def gap_at(pace: float) -> RateGap | None:
        return _first_gap(curves, slack, pace) or _later_gap(candidate, reference, curves, pace)

    parted, gap = _first_gap(curves, 0.0, 1.0), gap_at(1.0)
    return Rates(
        apart=None if gap else _inputs_apart(candidate),
        gap=gap,
        by_samples=bool(gap and not gap.is_stepped_otherwise and ratio > 1 and not gap_at(ratio)),
        factor=_factor(curves, {ratio, *(candidate.counts(reference) if reference.world else ())}),
        parted_at=parted.step if parted else None,
        foretold=bool(_schedules(candidate, reference, curves)),
    )


@dataclass(frozen=True)
class _Curve:
    """One group of one optimizer, on both sides."""

    ours: list[Step]
    theirs: list[Step]
    rates: list[float]
    expected: list[float]
    factor: float


def _curves(candidate: Side, reference: Side) -> list[_Curve]:
    curves = []
    for ours, theirs in zip(_by_turn(candidate), _by_turn(reference), strict=False):
        groups = {len(step.lr) for step in (*ours, *theirs)}
        for group in [] if 0 in groups else range(max(groups)) if len(groups) == 1 else [None]:
            rates, expected = ([max(s.lr) if group is None else s.lr[group] for s in side] for side in (ours, theirs))
            ratios = (rate / other for rate, other in zip(rates, expected, strict=False) if rate and other)
            factor = _base_factor(ours[0], theirs[0], group or 0) or next(ratios, 1.0)
            curves.append(_Curve(ours, theirs, rates, expected, factor))
    return curves


def _by_turn(side: Side) -> list[list[Step]]:
    """Rank 0's steps, for each of the optimizers that take turns."""
    turns: dict[int, int] = defaultdict(int)
    found: dict[int, list[Step]] = defaultdict(list)
    for step, *_ in side.records:
        found[turns[step.step]].append(step)
        turns[step.step] += 1
    return list(found.values())


def _base_factor(step: Step, theirs: Step, group: int) -> float | None:
    """A warm-up that runs twice as fast also looks like twice the rate; the scheduler's base rates tell which."""
    ours, expected = (one.settings.get("initial_lr", []) for one in (step, theirs))
    return ours[group] / expected[group] if len(ours) == len(expected) > group and expected[group] else None


def _factor(curves: list[_Curve], ratios: set[float]) -> RateFactor | None:
    rules = [ratio**power for ratio in ratios for power in (1, 0.5, -0.5, -1)]
    found = [
        RateFactor(
            curve.ours[0].step, curve.factor, any(math.isclose(curve.factor, rule, rel_tol=0.01) for rule in rules)
        )
        for curve in curves
        if not math.isclose(curve.factor, 1, rel_tol=_OF_A_RATE)
    ]
    return min(found, key=lambda one: one.by_a_rule, default=None)


def _first_gap(curves: list[_Curve], slack: float, pace: float) -> RateGap | None:
    """A rate must be one that the reference has between the same step and `pace` times that step."""
    gaps = []
    for curve in curves:
        last = len(curve.expected) - 1
        beyond = 2 * curve.expected[-1] - curve.expected[max(0, last - 1)]
        known = curve.factor * np.array([*curve.expected, beyond, 2 * beyond - curve.expected[-1]])
        for place, rate in enumerate(curve.rates[: int(last / pace) + 1]):
            start, end = place * (1 - slack), (place * (1 + slack) if pace == 1 else (place + 1) * pace * (1 + slack))
            near = np.interp([start, *range(math.ceil(start), math.floor(end) + 1), end], range(len(known)), known)
            if not near.min() * (1 - _OF_A_RATE) - 1e-15 <= rate <= near.max() * (1 + _OF_A_RATE) + 1e-15:
                ours, theirs = curve.ours[place], curve.theirs[place]
                advances = (ours.advances, theirs.advances) if ours.advances and theirs.advances else None
                gaps.append(RateGap(ours.step, rate, curve.expected[place], curve.factor, advances))
                break
    return min(gaps, key=lambda gap: gap.step, default=None)


def _schedules(candidate: Side, reference: Side, curves: list[_Curve]) -> list[tuple[list[float], list[float]]]:
    """Both sides' rates beyond the budget, by scheduler, where they can be paired."""
    ours, theirs = (side.traces[0].schedules if side.traces else [] for side in (candidate, reference))
    if len(ours) != len(theirs) or len({round(curve.factor, 4) for curve in curves}) != 1:
        return []
    return [(one.rates, other.rates) for one, other in zip(ours, theirs, strict=True) if one.rates and other.rates]


def _later_gap(candidate: Side, reference: Side, curves: list[_Curve], pace: float) -> RateGap | None:
    for rates, expected in _schedules(candidate, reference, curves):
        factor, ahead = curves[0].factor, math.ceil(math.log(pace, 1.1)) + 2
        for place in range(1, min(_end(rates), _end(expected))):
            near = [factor * rate for rate in expected[place - 1 : place + ahead]]
            margin = _OF_THE_PEAK * factor * max(expected[: _end(expected)])
            is_known = SCHEDULE_STEPS[place] >= candidate.steps and (pace == 1 or place + ahead <= _end(expected))
            if is_known and not min(near) - margin <= rates[place] <= max(near) + margin:
                return RateGap(SCHEDULE_STEPS[place], rates[place], expected[place], factor)
    return None


def _end(rates: list[float]) -> int:
    """Where a schedule has run its course: a cosine that is read further rises again."""
    has_fallen = False
    for place in range(1, len(rates)):
        has_fallen = has_fallen or rates[place] < rates[place - 1]
        if has_fallen and (rates[place] > rates[place - 1] or rates[place] < 0):
            return place
    return len(rates)


def _rates_apart(side: Side) -> RatesApart | None:
    for steps in side.records:
        first = steps[0]
        apart = {rank: one.lr for rank, one in zip(side.ranks, steps, strict=True) if not _close(one.lr, first.lr)}
        if apart:
            return RatesApart(first.step, list(apart), next(iter(apart.values())), first.lr)
    return None


def _inputs_apart(side: Side) -> InputsApart | None:
    """Pinned weights don't learn, so such a scheduler may not act within the budget. What it is told shows enough."""
    told = [[entry for entry in trace.logged if entry.source == PLATEAU] for trace in side.traces]
    for first, *others in zip(*told, strict=False):
        if apart := [rank for rank, entry in enumerate(others, 1) if not _close([entry.value], [first.value])]:
            return InputsApart(first.step, apart, first.name, others[apart[0] - 1].value, first.value)
    return None


def _close(ours: list[float], theirs: list[float]) -> bool:
    return len(ours) == len(theirs) and all(math.isclose(a, b, rel_tol=1e-9) for a, b in zip(ours, theirs, strict=True))
