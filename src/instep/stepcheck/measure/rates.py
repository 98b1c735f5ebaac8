"""The learning rates: between the ranks, and against the reference's."""

import math
from dataclasses import dataclass

from instep.records.trace import PLATEAU, Step
from instep.stepcheck.sides import Side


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


@dataclass(frozen=True)
class RateFactor:
    """The rates differ by a constant factor, and in no other way."""

    step: int
    value: float


RateDifference = RatesApart | InputsApart | RateGap | RateFactor


def first_difference(candidate: Side, reference: Side) -> RateDifference | None:
    factors: dict[tuple[int, int], float] = {}
    scaled: RateFactor | None = None
    turns: dict[int, int] = {}
    for record, steps in enumerate(candidate.records):
        step = steps[0]
        turn = turns[step.step] = turns.get(step.step, -1) + 1
        apart = {rank: one.lr for rank, one in zip(candidate.ranks, steps, strict=True) if not _close(one.lr, step.lr)}
        if apart:
            return RatesApart(step.step, list(apart), next(iter(apart.values())), step.lr)
        if record >= len(reference.records):
            continue
        theirs = reference.records[record][0]
        for group, (ours, expected) in enumerate(_paired(step, theirs)):
            key = (turn, group)
            if key not in factors and (known := _base_factor(step, theirs, group) or (expected and ours / expected)):
                factors[key] = known
            factor = factors.get(key, 1.0)
            if not math.isclose(ours, factor * expected, rel_tol=1e-5, abs_tol=1e-15):
                return RateGap(step.step, ours, expected, factor)
            if scaled is None and not math.isclose(factor, 1, rel_tol=1e-5):
                scaled = RateFactor(step.step, factor)
    return _inputs_apart(candidate) or scaled


def _inputs_apart(side: Side) -> InputsApart | None:
    """Pinned weights don't learn, so such a scheduler may not act within the budget. What it is told shows enough."""
    told = [[entry for entry in trace.logged if entry.source == PLATEAU] for trace in side.traces]
    for first, *others in zip(*told, strict=False):
        if apart := [rank for rank, entry in enumerate(others, 1) if not _close([entry.value], [first.value])]:
            return InputsApart(first.step, apart, first.name, others[apart[0] - 1].value, first.value)
    return None


def _paired(step: Step, theirs: Step) -> list[tuple[float, float]]:
    if len(step.lr) == len(theirs.lr):
        return list(zip(step.lr, theirs.lr, strict=True))
    return [(max(step.lr), max(theirs.lr))] if step.lr and theirs.lr else []


def _base_factor(step: Step, theirs: Step, group: int) -> float | None:
    """A warm-up that runs twice as fast also looks like twice the rate; the scheduler's base rates tell which."""
    ours, expected = (one.settings.get("initial_lr", []) for one in (step, theirs))
    return ours[group] / expected[group] if len(ours) == len(expected) > group and expected[group] else None


def _close(ours: list[float], theirs: list[float]) -> bool:
    return len(ours) == len(theirs) and all(math.isclose(a, b, rel_tol=1e-9) for a, b in zip(ours, theirs, strict=True))
