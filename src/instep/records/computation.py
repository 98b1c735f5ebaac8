"""All that one rank computed in one step, for finding where two sides part. Standard library only."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from instep.records.trace import Sketch, pack, unpacked

PROJECTIONS = 2
MASKED = -5e3  # a value below this stands for minus infinity, and would drown the others


class Rows(NamedTuple):
    """A tensor, sketched along each of its axes, since only the other side's shape tells which one counts samples.

    Each slice across an axis is summed with seeded weights, `PROJECTIONS` times. A lone number is its own sketch.
    """

    shape: list[int]
    norm: float
    by_axis: list[Sketch]


def added(earlier: Rows | None, rows: Rows) -> Rows:
    """Of the sum of two tensors. Its norm is that of two that have nothing in common."""
    if earlier is None or earlier.shape != rows.shape:
        return rows
    axes = zip(map(unpacked, earlier.by_axis), map(unpacked, rows.by_axis), strict=True)
    sums = [pack(list(map(operator.add, *both))) for both in axes]
    return Rows(rows.shape, math.hypot(earlier.norm, rows.norm), sums)


class Line(NamedTuple):
    file: str
    number: int


class Site(NamedTuple):
    module: str | None = None  # the innermost one that was running
    line: Line | None = None  # the user's innermost
    line_module: str | None = None  # whose code that line is
    library_line: Line | None = None  # further in


@dataclass
class Value:
    rows: Rows | None  # None for a weight, or a tensor of a kind that can't be sketched
    made_by: int | None = None
    weight: str | None = None  # its name, which is empty if it has none
    gradient: Rows | None = None


@dataclass
class Operation:
    name: str
    site: Site
    code: int  # a hash of its line's text, which survives a move of the line
    inputs: list[int]
    numbers: list[float]  # its plain arguments
    outputs: list[int] = field(default_factory=list)
    gradients: dict[int, Rows] = field(default_factory=dict)  # that it passed back, by the input's place
    hides_modules: bool = False  # its backward pass runs other modules', unseen


@dataclass
class Boundary:
    """Under Keras, what enters or leaves a layer."""

    layer: str
    parent: str | None
    leaves: bool
    place: int  # among the tensors that cross it
    rows: Rows
    is_gradient: bool = False


@dataclass
class Computation:
    values: list[Value] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)
    backward_passes: list[int] = field(default_factory=list)  # operations, whose inputs are the losses
    hooks: dict[str, Line] = field(default_factory=dict)  # where the script has given a weight one, by its name
    boundaries: list[Boundary] = field(default_factory=list)  # in the order in which they were crossed

    def to_json(self) -> dict[str, Any]:
        records = {name: [vars(one) for one in getattr(self, name)] for name in ("values", "operations", "boundaries")}
        return vars(self) | records

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Computation:
        values = [Value(**one | {key: _rows(one[key]) for key in ("rows", "gradient")}) for one in stored["values"]]
        boundaries = [Boundary(**one | {"rows": Rows(*one["rows"])}) for one in stored["boundaries"]]
        operations = list(map(_operation, stored["operations"]))
        hooks = {name: Line(*line) for name, line in stored["hooks"].items()}
        return cls(values, operations, stored["backward_passes"], hooks, boundaries)


def _rows(stored: list[Any] | None) -> Rows | None:
    return Rows(*stored) if stored else None


def _operation(stored: dict[str, Any]) -> Operation:
    module, line, line_module, library_line = stored["site"]
    site = Site(module, line and Line(*line), line_module, library_line and Line(*library_line))
    gradients = {int(place): Rows(*rows) for place, rows in stored["gradients"].items()}
    return replace(Operation(**stored), site=site, gradients=gradients)
