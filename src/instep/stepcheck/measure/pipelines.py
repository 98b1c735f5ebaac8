"""Counts of the samples that tf.data delivers, where there are no indices to go by."""

from dataclasses import dataclass
from itertools import pairwise

from instep.records.trace import Pass
from instep.stepcheck.measure.samples import RepeatedOrder
from instep.stepcheck.sides import Side


@dataclass(frozen=True)
class Repeats:
    """Among as many of an epoch's first samples as both sides have."""

    first_step: int
    samples: int
    candidate: int
    reference: int


@dataclass(frozen=True)
class Pipeline:
    repeats: list[Repeats]
    repeated_orders: list[RepeatedOrder]


def count_pipeline(candidate: Side, reference: Side) -> Pipeline:
    repeats, repeated = [], []
    for ours, theirs in zip(candidate.epochs, reference.epochs, strict=False):
        sides = _in_order(ours), _in_order(theirs)
        count = min(map(len, sides))
        repeats.append(Repeats(ours[0].first_step, count, *(count - len(set(marks[:count])) for marks in sides)))
    for before, after in pairwise(passes[0] for passes in candidate.epochs):
        earlier, order = _in_order([before]), _in_order([after])
        if after.shuffled and before.shuffled and order == earlier[: len(order)]:
            repeated.append(RepeatedOrder(after.first_step, len(set(order))))
    return Pipeline(repeats, repeated)


def _in_order(passes: list[Pass]) -> list[int]:
    """An epoch's samples, step by step."""
    steps = zip(*(one.fingerprints for one in passes), strict=False)
    return [mark for batches in steps for batch in batches for mark in batch]
