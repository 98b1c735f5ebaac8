"""The weights that a step starts from, and the buffers that it leaves."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from instep.stepcheck.measure import rounding
from instep.stepcheck.measure.gaps import Gap, first_gap
from instep.stepcheck.sides import Side, names_in, norm


@dataclass(frozen=True)
class Shapes:
    """A tensor that the two models don't have alike. None stands for no such tensor."""

    tensor: str
    candidate: list[int] | None
    reference: list[int] | None


@dataclass(frozen=True)
class BufferGap:
    gap: Gap
    synchronized_apart: list[str]  # buffers that a layer was asked to synchronize, and that differ between the ranks


def start_between_ranks(side: Side, record: int, ignored: Collection[str] = ()) -> Gap | None:
    names = _started(side, record, ignored)
    ours = side.sketches(record, "start", names)
    return first_gap(names, ours, ours[0], rounding.BETWEEN_RANKS * norm(ours[0]))


def never_trained(side: Side, names: Collection[str]) -> bool:
    return not any(
        name in step.gradient or name in step.buffer for steps in side.records for step in steps for name in names
    )


def other_shapes(candidate: Side, reference: Side, record: int) -> Shapes | None:
    for name in names_in([candidate.records[record][0], reference.records[record][0]], "gradient"):
        if candidate.shapes.get(name) != reference.shapes.get(name):
            return Shapes(name, candidate.shapes.get(name), reference.shapes.get(name))
    return None


def start_gap(candidate: Side, reference: Side, record: int, ignored: Collection[str]) -> Gap | None:
    ours, theirs = candidate.records[record][0], reference.records[record][0]
    names = _started(candidate, record, ignored)
    names = [name for name in names if name in theirs.start and theirs.shapes[name] == ours.shapes[name]]
    return _gap(candidate, reference, record, "start", names)


def differing_weights(candidate: Side, reference: Side) -> dict[str, float]:
    """The weights whose initial values differ from the reference's, with their RMS."""
    step = candidate.records[0][0]
    names = [name for name in step.start if name not in step.buffer and reference.shapes.get(name) == step.shapes[name]]
    differing = list(gap.each) if (gap := _gap(candidate, reference, 0, "start", names)) else []
    norms = norm(reference.sketches(0, "start", differing)[0])
    return {name: float(one) / math.prod(step.shapes[name]) ** 0.5 for name, one in zip(differing, norms, strict=True)}


def multiples(candidate: Side, reference: Side) -> set[str]:
    """The weights whose initial values are the same draws on both sides, whatever their scale."""
    names = [name for name, shape in candidate.shapes.items() if math.prod(shape) > 1]
    ours, theirs = (side.sketches(0, "start", names)[0] for side in (candidate, reference))
    alike = np.abs((ours * theirs).sum(axis=1)) > (1 - rounding.ULPS) * norm(ours) * norm(theirs)
    return {name for name, is_alike in zip(names, alike, strict=True) if is_alike}


def zero_weights(side: Side) -> list[str]:
    """The trained ones that start at zero."""
    names = list(side.records[0][0].gradient)
    return [name for name, start in zip(names, side.sketches(0, "start", names)[0], strict=True) if not start.any()]


def moved(candidate: Side, reference: Side, record: int) -> Gap | None:
    """In what the script did to the weights since the last step."""
    names = names_in([*candidate.records[record], *reference.records[record]], "moved")
    return _gap(candidate, reference, record, "moved", names)


def buffer_gap(candidate: Side, reference: Side, record: int) -> BufferGap | None:
    ours, theirs = candidate.records[record][0], reference.records[record][0]
    per_rank = set(candidate.statistics_per_rank) if max(candidate.world, reference.world) > 1 else set()
    names = [
        name
        for name in ours.buffer
        if name in theirs.buffer and name not in per_rank and candidate.shapes.get(name) == reference.shapes.get(name)
    ]
    if not (gap := _gap(candidate, reference, record, "buffer", names, least=1e-6)):
        return None
    synchronized = candidate.facts.synchronized_buffers
    apart = rounding.ranks_apart(candidate.sketches(record, "buffer", synchronized)).any(axis=0)
    return BufferGap(gap, [synchronized[place] for place in np.flatnonzero(apart)])


def _started(side: Side, record: int, ignored: Collection[str]) -> list[str]:
    steps = side.records[record]
    return [name for name in steps[0].start if name not in ignored and all(name in other.start for other in steps)]


def _gap(candidate: Side, reference: Side, record: int, field: str, names: list[str], least: float = 0) -> Gap | None:
    expected = reference.sketches(record, field, names)[0]
    limits = rounding.OF_A_VALUE * norm(expected) + least
    return first_gap(names, candidate.sketches(record, field, names), expected, limits)
