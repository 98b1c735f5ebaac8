"""Has one process compute what a rank did: with that rank's generator states, and its data in place of other data.

Plain numbers stay the script's own, since one of them may be the rank count that it wrongly multiplies by.
"""

from __future__ import annotations

import math
from functools import cached_property
from typing import get_args

import torch

from instep.probe.session import Session
from instep.probe.torch import generators
from instep.probe.torch.events import Backward, BackwardEnded, Batch, Operation, Updated, UpdateSkipped
from instep.probe.torch.tape import Tape
from instep.records.trace import Likeness


class ReplayedTape:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._number = self._first_of_step = 0
        on = session.events.on
        on(Batch, lambda _: self._restore_generators())
        on(Operation, self._operation)
        on(Backward, self._backward)
        on(BackwardEnded, lambda _: self._turn_to(self._number + 1))
        on(Updated, self._updated)
        on(UpdateSkipped, lambda _: self._turn_to(self._first_of_step))

    @cached_property
    def _tape(self) -> Tape:
        """What has been replayed is taken off it. It is empty beyond the candidate's steps."""
        plan = self._session.reference
        if self._number >= len(plan.tapes):
            return Tape([])
        tape = Tape.load(plan.files, *plan.tapes[self._number])
        if not self._number:
            del tape.generators[0]  # from before the script began
        return tape

    def _turn_to(self, number: int) -> None:
        self._number = number
        vars(self).pop("_tape", None)
        if number:
            self._restore_generators()

    def _restore_generators(self) -> None:
        if self._tape.generators:
            self._tape.generators.pop(0).restore()

    def _operation(self, event: Operation) -> None:
        if (theirs := self._tape.operations.pop(event.place, None)) is None:
            return self._at_best("loose")
        if (len(theirs.data), len(theirs.numbers)) != (len(event.data), len(event.numbers)):
            return self._at_best("unlike")
        if theirs.generators and not generators.are_same(theirs.generators, generators.of_torch()):
            generators.set_torch(theirs.generators)
            self._at_best("loose")
        for own, number in zip(event.numbers, theirs.numbers, strict=True):
            self._at_best(_likeness(own, number, self._session.reference.ranks))
        for place, (tensor, kept) in enumerate(zip(event.data, theirs.data, strict=True)):
            if kept is None or kept.dtype != tensor.dtype:
                self._at_best("unlike")
            elif kept.shape != tensor.shape:
                event.data[place] = kept.to(tensor.device) if self._session.reference.reshapes else tensor
                self._at_best("unlike")
            elif not torch.equal(kept := kept.to(tensor.device), tensor):
                event.data[place], self._session.recorder.step.replaced = kept, True
                self._at_best("loose")

    def _backward(self, _: Backward) -> None:
        if self._tape.operations:
            self._at_best("loose")

    def _updated(self, _: Updated) -> None:
        self._first_of_step = self._number

    def _at_best(self, likeness: Likeness) -> None:
        step = self._session.recorder.step
        step.likeness = max(step.likeness, likeness, key=get_args(Likeness).index)


def _likeness(own: float, theirs: float, ranks: int) -> Likeness:
    if own == theirs or (math.isnan(own) and math.isnan(theirs)):
        return "exact"
    return (
        "scaled" if any(math.isclose(own * factor, theirs, rel_tol=1e-6) for factor in (ranks, 1 / ranks)) else "unlike"
    )
