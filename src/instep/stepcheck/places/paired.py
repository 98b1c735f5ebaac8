"""One step of both sides, operation by operation."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from instep.records.computation import Computation, Operation, Rows, Value
from instep.stepcheck.places import likeness
from instep.stepcheck.places.alignment import align
from instep.stepcheck.places.likeness import Likeness


class Port(NamedTuple):
    """Where a tensor enters or leaves one of the leading rank's operations."""

    operation: int
    place: int
    is_input: bool


class _Part(NamedTuple):
    """A rank, or the passes of a reference that stand for one."""

    run: Computation
    partners: dict[int, int]


_Reader = Callable[[Computation, Operation, Port], Rows | None]


class Paired:
    def __init__(self, ours: Sequence[Computation], theirs: Sequence[Computation], limit: float) -> None:
        self.limit = limit
        # Where one rank does more than the others, that may be the fault.
        self.lead = lead = max(ours, key=lambda run: len(run.operations))
        self._share = len(theirs) / len(ours)
        self._ours = [_Part(run, align(lead, _all(lead), run, _all(run))) for run in ours]
        passes = len(lead.backward_passes)
        self.takes_turns = len(theirs) == 1 < len(ours) and len(theirs[0].backward_passes) == passes * len(ours)
        if self.takes_turns:
            self._theirs = [_in_turn(lead, theirs[0], rank, len(ours)) for rank in range(len(ours))]
        else:
            self._theirs = [_Part(run, align(lead, _all(lead), run, _all(run))) for run in theirs]
        self.are_comparable = self.takes_turns or all(len(run.backward_passes) == passes for run in theirs)
        self.is_split_alike = len(self._ours) == len(self._theirs)
        self.consumers: dict[int, list[Port]] = defaultdict(list)
        for number, operation in enumerate(lead.operations):
            for place, value in enumerate(operation.inputs):
                self.consumers[value].append(Port(number, place, is_input=True))
        self.value = functools.cache(self._value)
        self.gradient = functools.cache(self._gradient)

    def value_at(self, port: Port) -> int:
        return _values(self.lead.operations[port.operation], port)[port.place]

    def inputs(self, number: int) -> list[Port]:
        return [Port(number, place, is_input=True) for place in range(len(self.lead.operations[number].inputs))]

    def outputs(self, number: int) -> list[Port]:
        return [Port(number, place, is_input=False) for place in range(len(self.lead.operations[number].outputs))]

    def source(self, value: int) -> Port | None:
        """Its place is -1 for a tensor that the operation changed through a view."""
        if (number := self.lead.values[value].made_by) is None:
            return None
        outputs = self.lead.operations[number].outputs
        return Port(number, outputs.index(value) if value in outputs else -1, is_input=False)

    def has_partners(self, number: int) -> bool:
        return all(number in part.partners for part in (*self._ours, *self._theirs))

    def other_numbers(self, number: int) -> tuple[float, float] | None:
        """The first plain argument in which a rank's call differs from the other side's."""
        ours, theirs = ([part.run.operations[part.partners[number]] for part in side] for side in self._sides)
        pairs = zip(ours, theirs if self.is_split_alike else itertools.repeat(theirs[0]), strict=False)
        numbers = (both for own, other in pairs for both in zip(own.numbers, other.numbers, strict=False))
        return next((both for both in numbers if both[0] != both[1]), None)

    def maker_on_their_side(self, port: Port) -> Operation | None:
        """The operation that gave the partner this input, if the candidate has none like it."""
        run, partners = self._theirs[0]
        made_by = _value(run, run.operations[partners[port.operation]], port).made_by
        return None if made_by is None or made_by in partners.values() else run.operations[made_by]

    @property
    def _sides(self) -> tuple[list[_Part], list[_Part]]:
        return self._ours, self._theirs

    def _value(self, port: Port) -> Likeness | None:
        """None where it can't be compared."""
        if port.place >= 0 and self.lead.values[self.value_at(port)].weight is not None:
            return Likeness("whole", 0.0)  # pinned
        if not (found := self._read(port, lambda run, operation, port: _value(run, operation, port).rows)):
            return None
        if self.takes_turns and not found[0][0].shape:  # a loss is divided by another number of passes
            alike = (likeness.of_gradients(*found, "whole", factor) for factor in (1, self._share))
            return min(alike, key=lambda one: one.gap)
        return likeness.of_values(*found, self.limit)

    def _gradient(self, port: Port) -> Likeness | None:
        def read(run: Computation, operation: Operation, port: Port) -> Rows | None:
            return operation.gradients.get(port.place) if port.is_input else _value(run, operation, port).gradient

        found, value = self._read(port, read), self.value(port)
        if not found or (self.takes_turns and not found[0][0].shape):
            return None
        return likeness.of_gradients(*found, value.kind if value else "whole", self._share)

    def _read(self, port: Port, read: _Reader) -> tuple[list[Rows], list[Rows]] | None:
        if port.place < 0 or not self.has_partners(port.operation):
            return None
        count = len(_values(self.lead.operations[port.operation], port))
        sides: tuple[list[Rows], list[Rows]] = [], []
        for found, parts in zip(sides, self._sides, strict=True):
            for run, partners in parts:
                operation = run.operations[partners[port.operation]]
                if len(_values(operation, port)) != count or (rows := read(run, operation, port)) is None:
                    return None
                found.append(rows)
        return sides


def _all(run: Computation) -> range:
    return range(len(run.operations))


def _values(operation: Operation, port: Port) -> list[int]:
    return operation.inputs if port.is_input else operation.outputs


def _value(run: Computation, operation: Operation, port: Port) -> Value:
    return run.values[_values(operation, port)[port.place]]


def _passes(run: Computation) -> list[range]:
    return [range(start + 1, end + 1) for start, end in itertools.pairwise([-1, *run.backward_passes])]


def _in_turn(lead: Computation, reference: Computation, rank: int, ranks: int) -> _Part:
    """A reference that accumulates more takes the ranks' batches one after another."""
    own, other = _passes(lead), _passes(reference)
    pairs = (align(lead, ours, reference, theirs) for ours, theirs in zip(own, other[rank::ranks], strict=True))
    return _Part(reference, {number: partner for one in pairs for number, partner in one.items()})
