"""Gaps between tensors, beside their limits."""

from dataclasses import dataclass

import numpy as np

from instep.stepcheck.measure.rounding import relative
from instep.stepcheck.sides import Array, norm


@dataclass(frozen=True)
class PerTensor:
    """Each tensor's gap on its worst rank, its limit, and the norm of the reference's."""

    names: list[str]
    gaps: Array
    limits: Array
    norms: Array

    @classmethod
    def of(cls, names: list[str], ours: Array, theirs: Array, limits: Array) -> "PerTensor":
        return cls(names, norm(ours - theirs).max(axis=0), limits, norm(theirs))

    def ratios(self) -> dict[str, float]:
        """Each gap over its limit."""
        return dict(zip(self.names, (self.gaps / self.limits).tolist(), strict=True))


@dataclass(frozen=True)
class Gap:
    """The first of several tensors that are outside their limits. Gaps and limits are shares of a tensor's norm."""

    tensor: str
    observed: float
    limit: float
    ranks: list[int]
    each: dict[str, float]  # the gaps of all that are outside
    total: int  # tensors compared

    def resembles(self, other: "Gap | None") -> bool:
        """Rounding at a kink strikes at random steps; a fault strikes the same tensors at the same step again."""
        before = other.each if other else {}
        return any(name in before and 0.1 < gap / before[name] < 10 for name, gap in self.each.items())


def first_gap(names: list[str], ours: Array, theirs: Array, limits: Array) -> Gap | None:
    """`ours` is `[rank, tensor, bucket]`, and `theirs` is `[tensor, bucket]`."""
    gaps = norm(ours - theirs)
    outside = gaps > limits
    places = np.flatnonzero(outside.any(axis=0))
    if not len(places):
        return None
    sizes = np.maximum(norm(theirs), norm(ours).max(axis=0) * (norm(theirs) == 0))
    each = {names[place]: relative(gaps[:, place].max(), sizes[place]) for place in places}
    place, ranks = places[0], [int(rank) for rank in np.flatnonzero(outside.any(axis=1))]
    return Gap(names[place], each[names[place]], relative(limits[place], sizes[place]), ranks, each, len(names))
