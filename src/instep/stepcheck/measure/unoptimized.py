"""Weights that the script changes without an optimizer, between the ranks that compute with them."""

import math
from collections import defaultdict
from dataclasses import dataclass

from instep.records.trace import Used
from instep.stepcheck.measure import rounding
from instep.stepcheck.sides import Side


@dataclass(frozen=True)
class Parted:
    model: str
    step: int  # the last that had ended when the model was called
    tensors: list[str]
    ranks: list[int]  # that call it
    unchanged_on: list[int]


def first_parted(side: Side) -> Parted | None:
    calls: dict[tuple[int, str], dict[int, Used]] = defaultdict(dict)
    for trace in side.traces:
        for used in trace.used:
            calls[used.step, used.model][trace.header.rank] = used
    for (step, model), by_rank in sorted(calls.items()):
        names = dict.fromkeys(name for used in by_rank.values() for name in used.changed)
        if parted := [name for name in names if _have_parted([used.changed.get(name) for used in by_rank.values()])]:
            unchanged = [rank for rank, used in by_rank.items() if parted[0] not in used.changed]
            return Parted(model, max(0, step - 1), parted, list(by_rank), unchanged)
    return None


def _have_parted(glances: list[list[float] | None]) -> bool:
    """Copies that began apart, as before DDP's broadcast, may stay so."""
    changed = [one for one in glances if one]
    if len(changed) < len(glances):
        return not all(_are_same(one) for one in changed)
    return _are_same([first for first, _ in changed]) and not _are_same([now for _, now in changed])


def _are_same(values: list[float]) -> bool:
    return math.isclose(min(values), max(values), rel_tol=rounding.BETWEEN_RANKS / 10)
