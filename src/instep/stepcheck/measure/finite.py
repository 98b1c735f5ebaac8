"""Where a side first holds NaN or infinity."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from instep.stepcheck.sides import Side, names_in


@dataclass(frozen=True)
class NonFinite:
    record: int
    step: int
    part: Literal["loss", "gradient", "update", "buffer"]
    ranks: list[int]
    tensor: str | None = None
    loss: float | None = None


def first_non_finite(side: Side, records: int) -> NonFinite | None:
    """Within that many records."""
    by_design = _non_finite_from_the_start(side) if side.records else set()
    for record, steps in enumerate(side.records[:records]):
        losses = {r: step.loss for r, step in zip(side.ranks, steps, strict=True) if not math.isfinite(step.loss or 0)}
        if losses:
            return NonFinite(record, steps[0].step, "loss", list(losses), loss=next(iter(losses.values())))
        for part in ("gradient", "update", "buffer"):
            names = [name for name in names_in(steps, part) if name not in by_design]
            finite = np.isfinite(side.sketches(record, part, names, add_shards=False).sum(axis=2))
            if not finite.all():
                ranks = [int(rank) for rank in np.flatnonzero(~finite.all(axis=1))]
                return NonFinite(record, steps[0].step, part, ranks, names[np.flatnonzero(~finite.all(axis=0))[0]])
    return None


def non_finite_buffers(side: Side, record: int, place: int, names: tuple[str, ...]) -> list[str]:
    """On the rank at that place."""
    finite = np.isfinite(side.sketches(record, "buffer", names)[place]).all(axis=1)
    return [name for name, is_finite in zip(names, finite, strict=True) if not is_finite]


def _non_finite_from_the_start(side: Side) -> set[str]:
    """Such as an attention mask of minus infinity."""
    names = [name for name in side.records[0][0].start if name in side.records[0][0].buffer]
    finite = np.isfinite(side.sketches(0, "start", names).sum(axis=(0, 2)))
    return {name for name, is_finite in zip(names, finite, strict=True) if not is_finite}
