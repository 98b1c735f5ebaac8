"""Whether the ranks' tensors make up the other side's, however the samples are laid out in them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from instep.records.computation import PROJECTIONS, Rows
from instep.records.trace import pack
from instep.stepcheck.sides import Array, unpack

_FOLDED = 16  # numbers that a stored sketch keeps

# "rows": each rank has its samples' part. "whole": each has the same as its counterpart. "mean" and "sum": the other
# side's is that of the ranks'.
Kind = Literal["rows", "whole", "mean", "sum"]


@dataclass(frozen=True)
class Likeness:
    kind: Kind
    gap: float  # relative to the tensor's norm
    turns: frozenset[int] = frozenset()  # in how many the ranks' rows follow each other there; empty for no such order


UNLIKE = Likeness("rows", math.inf)


def of_values(ours: Sequence[Rows], theirs: Sequence[Rows], limit: float) -> Likeness:
    if len(ours) == len(theirs):
        return _one_by_one(ours, theirs, 1)
    if not _have_one_shape(ours, theirs):
        return _as_rows(ours, theirs, 1, limit)
    own, other = _flat(ours), _flat(theirs).mean(axis=0)
    gaps: dict[Kind, float] = {
        "whole": max(_gap(rank, other, theirs) for rank in own),
        "mean": _gap(own.mean(axis=0), other, theirs),
        "sum": _gap(own.mean(axis=0) * len(ours) / len(theirs), other, theirs),
    }
    kind = next((kind for kind, gap in gaps.items() if gap <= limit), min(gaps, key=gaps.__getitem__))
    return Likeness(kind, gaps[kind])


def of_gradients(ours: Sequence[Rows], theirs: Sequence[Rows], kind: Kind, share: float) -> Likeness:
    """`kind` is that of the tensor itself. `share`: what a rank's gradient counts, against one of the other side's."""
    if len(ours) == len(theirs):
        return _one_by_one(ours, theirs, share)
    if not _have_one_shape(ours, theirs):
        return _as_rows(ours, theirs, share)
    own = _flat(ours).mean(axis=0) * (share if kind == "sum" else 1)
    return Likeness(kind, _gap(own, _flat(theirs).mean(axis=0), theirs))


def scale_between(ours: Sequence[Rows], theirs: Sequence[Rows]) -> float:
    """What brings the norm of our rows to that of theirs."""
    own, other = (math.hypot(*(rows.norm for rows in side)) for side in (ours, theirs))
    return other / own if own else 1.0


def folded(rows: Rows) -> Rows:
    """A few numbers, from which no sample can be read. They serve against a tensor of the same shape."""
    flat = _flat([rows])[0]
    sums = np.bincount(np.arange(len(flat)) % _FOLDED, flat * _signs(len(flat)))
    return Rows(rows.shape, rows.norm, [pack(sums.tolist())])


def _signs(count: int) -> Array:
    # RandomState's streams never change between NumPy's versions.
    return np.random.RandomState(0).choice([-1.0, 1.0], count)


def _have_one_shape(ours: Sequence[Rows], theirs: Sequence[Rows]) -> bool:
    return all(rows.shape == ours[0].shape for rows in (*ours, *theirs))


def _flat(side: Sequence[Rows]) -> Array:
    """`[rank, number]`, scaled so that a rank's norm estimates its tensor's."""
    return np.array([np.concatenate(list(map(unpack, rows.by_axis))) / len(rows.by_axis) ** 0.5 for rows in side])


def _gap(own: Array, other: Array, theirs: Sequence[Rows]) -> float:
    distance = float(np.linalg.norm(own - other)) / PROJECTIONS**0.5
    size = max(rows.norm for rows in theirs)
    return distance / size if size else math.inf if distance else 0.0


def _one_by_one(ours: Sequence[Rows], theirs: Sequence[Rows], factor: float) -> Likeness:
    if any(own.shape != other.shape for own, other in zip(ours, theirs, strict=True)):
        return UNLIKE
    pairs = zip(ours, theirs, strict=True)
    return Likeness("whole", max(_gap(_flat([own]) * factor, _flat([other]), [other]) for own, other in pairs))


def _as_rows(ours: Sequence[Rows], theirs: Sequence[Rows], factor: float, limit: float = 0.0) -> Likeness:
    shapes = [rows.shape for rows in (*ours, *theirs)]
    axes = [axis for axis, lengths in enumerate(zip(*shapes, strict=False)) if len(set(lengths)) > 1]
    if len(set(map(len, shapes))) > 1 or len(axes) != 1:
        return UNLIKE
    own, other = ([unpack(rows.by_axis[axes[0]]).reshape(-1, PROJECTIONS) for rows in side] for side in (ours, theirs))
    own, joined = [rank * factor for rank in own], np.concatenate(other)
    if sum(map(len, own)) != len(joined):
        return UNLIKE
    whole = [Rows([], math.hypot(*(rows.norm for rows in theirs)), [])]
    turns = frozenset(turns for turns, one in _ways_to_join(own) if limit and _gap(one, joined, whole) <= limit)
    return Likeness("rows", _gap(np.sort(np.concatenate(own), axis=0), np.sort(joined, axis=0), whole), turns)


def _ways_to_join(ranks: list[Array]) -> Iterator[tuple[int, Array]]:
    """One rank's after the other's, or in turns: an axis may count views or positions, and samples within each."""
    yield 1, np.concatenate(ranks)
    length = len(ranks[0])
    if all(len(rank) == length for rank in ranks):
        for turns in (turns for turns in range(2, length + 1) if length % turns == 0):
            joined = np.concatenate([rank.reshape(turns, -1, PROJECTIONS) for rank in ranks], axis=1)
            yield turns, joined.reshape(-1, PROJECTIONS)
