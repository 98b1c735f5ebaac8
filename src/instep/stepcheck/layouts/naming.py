"""Finds the reference's name for each of a rank's weights: stages and experts may be numbered anew."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from instep.launch import teams
from instep.records.trace import RankTrace

_NUMBER = re.compile(r"\d+")


@dataclass(frozen=True)
class Held:
    """A weight as one rank has recorded it."""

    rank: int
    name: str
    shape: tuple[int, ...]
    size: float | None  # its RMS, if it is trained
    kind: str  # its name within its model, without the numbers
    numbers: tuple[int, ...]
    stage: tuple[int, int]  # a rank may hold several
    order: int  # on its rank


Pairs = dict[Held, Held]  # each rank's weights, with the reference's


def pair_up(traces: Sequence[RankTrace], reference: RankTrace) -> Pairs | None:
    """None unless every weight of both sides is accounted for. Initial values choose among the ways to do that."""
    stages, spread = teams.stages(traces), _positions(traces)
    ours = [one for trace, stage in zip(traces, stages, strict=True) for one in _weights_of(trace, stage)]
    ways = [
        way
        for theirs in (_weights_of(reference), _weights_of(reference, untied=True))
        for way in (
            _by_kind(ours, theirs, spread, in_turn=False),
            _by_kind(ours, theirs, spread, in_turn=True),
            _in_order(ours, theirs, lambda one: (one.stage, one.order)),
        )
    ]
    return max(filter(None, ways), key=_begin_alike, default=None)


def _weights_of(trace: RankTrace, stage: int = 0, *, untied: bool = False) -> list[Held]:
    """`untied`: a tied weight comes again under its other name, as two stages each hold it."""
    buffers = {name for step in trace.steps for name in step.buffer}
    shapes = {name: shape for step in trace.steps for name, shape in step.shapes.items() if name not in buffers}
    sizes = {name: size for step in trace.steps for name, size in step.size.items()}
    named = [(name, name) for name in shapes] + [pair for pair in trace.facts.aliases if untied and pair[1] in shapes]
    chunks, strays, found = dict(trace.facts.chunks), dict(trace.facts.strays), []
    for order, (own, name) in enumerate(named):
        prefix = max((prefix for prefix in chunks if own.startswith(prefix)), key=len, default="")
        plain, position = own.removeprefix(prefix), (strays.get(name, chunks.get(prefix, 0)), stage)
        kind, numbers = _NUMBER.sub("#", plain), tuple(map(int, _NUMBER.findall(plain)))
        shape = tuple(shapes[name])
        found.append(Held(trace.header.rank, name, shape, sizes.get(name), kind, numbers, position, order))
    return found


def _positions(traces: Sequence[RankTrace]) -> dict[int, int]:
    """Each rank's, among those over which its stage is spread."""
    found = dict.fromkeys(range(len(traces)), 0)
    for group in reversed(teams.groups(traces, *teams.WITHIN_A_STAGE)):
        found |= {rank: position for position, rank in enumerate(group)}
    return found


def _by_kind(ours: list[Held], theirs: list[Held], spread: dict[int, int], *, in_turn: bool) -> Pairs | None:
    kinds: dict[str, tuple[list[Held], list[Held]]] = defaultdict(lambda: ([], []))
    for side, weights in enumerate((ours, sorted(theirs, key=lambda one: (one.stage, one.numbers)))):
        for one in weights:
            kinds[one.kind][side].append(one)
    found: Pairs = {}
    for own, other in kinds.values():
        if not (own and other and (pairs := _of_one_kind(own, other, spread, in_turn))):
            return None
        found |= pairs
    return found


def _of_one_kind(own: list[Held], other: list[Held], spread: dict[int, int], in_turn: bool) -> Pairs | None:
    """As they are named; else stage after stage; else dealt out over a stage's ranks, in blocks or in turn."""
    places = {one.name: place for place, one in enumerate(other)}
    values = ([set(column) for column in zip(*(one.numbers for one in side), strict=True)] for side in (own, other))
    at = in_turn + max((at for at, (a, b) in enumerate(zip(*values, strict=True)) if a != b), default=0)
    keys: list[Callable[[Held], Any]] = [
        lambda one: one.numbers,
        lambda one: (one.stage, one.numbers),
        lambda one: (one.stage, one.numbers[:at], spread[one.rank], one.numbers[at:]),
    ]
    if {one.name for one in own} == set(places) and len(places) == len(other):
        keys = [lambda one: places[one.name]]
    return next(filter(None, (_in_order(own, other, key) for key in keys)), None)


def _in_order(own: list[Held], other: list[Held], key: Callable[[Held], Any]) -> Pairs | None:
    """Weights with the same key are copies or parts of one."""
    keys = sorted(set(map(key, own)))
    if len(keys) != len(other):
        return None
    wholes = dict(zip(keys, other, strict=True))
    pairs = {one: wholes[key(one)] for one in own}
    return pairs if all(_may_be_cut_from(*pair) for pair in pairs.items()) else None


def _may_be_cut_from(part: Held, whole: Held) -> bool:
    if len(part.shape) != len(whole.shape):
        return False
    unequal = [(own, other) for own, other in zip(part.shape, whole.shape, strict=True) if own != other]
    return not unequal or (len(unequal) == 1 and unequal[0][0] < unequal[0][1])


def _begin_alike(pairs: Pairs) -> bool:
    """All of them: stages that are initialised one by one, from one seed, each repeat the reference's first layers."""
    whole = [(own.size, other.size) for own, other in pairs.items() if own.shape == other.shape]
    return all(math.isclose(own, other, rel_tol=1e-6) for own, other in whole if own and other)
