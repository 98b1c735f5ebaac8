"""Where a fault lies."""

from dataclasses import dataclass
from typing import Literal

from instep.records.computation import Line, Operation

# "mixes-samples": the same call on the same samples, but in other company. "numbers": with other plain arguments.
# "extra", "missing": only the candidate, or only the other side, makes the call. "part": of a split model.
Reason = Literal["mixes-samples", "part", "numbers", "extra", "missing", "hook", "unknown"]
Direction = Literal["forward", "backward"]


@dataclass(frozen=True)
class Place:
    module: str | None = None
    lines: tuple[Line, ...] = ()  # the user's, and then a library's
    direction: Direction | None = None  # None where no search was needed
    reason: Reason = "unknown"
    call: str = ""
    numbers: tuple[float, float] | None = None  # the candidate's, and the other side's


def place_of(operation: Operation, direction: Direction, reason: Reason) -> Place:
    site = operation.site
    return Place(site.module, tuple(filter(None, [site.line, site.library_line])), direction, reason, operation.name)
