"""Follows a gap to where it begins.

Many tensors differ harmlessly, such as a rank's count before it is reduced. Only a gap that is handed on, from
tensor to tensor, to the one that is known to be wrong, can be its cause.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from instep.stepcheck.places.paired import Port

_JUMP = 30  # times the gaps that went in: any less may be their growth
_ROUNDING = 0.1  # of the limit


@dataclass(frozen=True)
class Beginning:
    port: Port  # it differs, and all that went into it is the same
    unknown: list[Port]  # on the way from those, and could not be compared
    same: list[Port]


def beginnings(
    ends: Iterable[Port], gap_at: Callable[[Port], float | None], before: Callable[[Port], list[Port]], limit: float
) -> list[Beginning]:
    def nearest(ports: list[Port]) -> tuple[dict[Port, float], list[Port]]:
        """The first ports that can be compared, and the others on the way to them."""
        known: dict[Port, float] = {}
        unknown: dict[Port, None] = {}
        while ports:
            if (gap := gap_at(port := ports.pop())) is not None:
                known[port] = gap
            elif port not in unknown:
                unknown[port] = None
                ports += before(port)
        return known, list(unknown)

    waiting = {port: gap for port, gap in nearest(list(ends))[0].items() if gap > limit}
    seen, found = set(waiting), []
    while waiting:
        port, gap = waiting.popitem()
        known, unknown = nearest(before(port))
        least = max(_ROUNDING * limit, min(limit, gap / _JUMP))
        carrying = {one: its for one, its in known.items() if its > least}
        if not carrying and gap > limit:
            found.append(Beginning(port, unknown, list(known)))
        waiting |= {one: its for one, its in carrying.items() if one not in seen}
        seen.update(carrying)
    return found
