"""Has one process compute what a rank did: with that rank's generator states, and its data in place of other data.

Plain numbers stay the script's own, since one of them may be the rank count that it wrongly multiplies by. Only a
script that takes the global batch when it is alone gets the rank's batch size, along with the rank's batch.
"""

from __future__ import annotations

import math
from functools import cached_property
from typing import get_args

import torch

from instep.probe.session import Session
from instep.probe.torch import generators
from instep.probe.torch.events import Backward, BackwardEnded, Batch, Operation, Reduced, Updated, UpdateSkipped
from instep.probe.torch.tape import Tape
from instep.records.trace import Likeness

_SAME_ACTIVATIONS = 1e-5


class ReplayedTape:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._number = self._first_of_step = 0
        self._is_patched = self._is_scaled = False  # so far in this pass: it was given data, or a number was scaled
        self._ranks_batch = 0  # its size, where the script has asked for the global batch
        on = session.events.on
        on(Batch, self._batch)
        on(Operation, self._operation)
        on(Reduced, self._reduced)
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
        try:
            tape = Tape.load(plan.files, *plan.tapes[self._number])
        except FileNotFoundError:  # Keras has trained, and replays its batches itself
            return Tape([])
        if not self._number:
            del tape.generators[0]  # from before the script began
        return tape

    def _turn_to(self, number: int) -> None:
        self._number, self._is_patched, self._is_scaled = number, False, False
        vars(self).pop("_tape", None)
        if number:
            self._restore_generators()

    def _batch(self, event: Batch) -> None:
        self._restore_generators()
        if event.epoch.record.batch_size == event.batch.samples * self._session.reference.ranks:
            self._ranks_batch = event.batch.samples

    def _restore_generators(self) -> None:
        if self._tape.generators:
            self._tape.generators.pop(0).restore()

    def _operation(self, event: Operation) -> None:
        if (theirs := self._tape.operations.pop(event.place, None)) is None:
            return self._at_best("loose")
        if (len(theirs.data), len(theirs.numbers)) != (len(event.data), len(event.numbers)):
            return self._at_best("unlike")
        # Data may also get in unseen, as through a custom function. Then the activations part before any number has.
        has_parted = not math.isclose(event.activations, theirs.activations, rel_tol=_SAME_ACTIVATIONS)
        if has_parted and self._is_patched and not self._is_scaled:
            self._at_best("loose")
        if theirs.generators and not generators.are_same(theirs.generators, generators.of_torch()):
            generators.set_torch(theirs.generators)
            self._is_patched = True
        for place, kept in enumerate(theirs.data):
            self._give_data(event, place, kept)
        for own, number in zip(event.numbers, theirs.numbers, strict=True):
            self._compare_numbers(event, own, number)

    def _give_data(self, event: Operation, place: int, kept: torch.Tensor | None) -> None:
        own, plan = event.data[place], self._session.reference
        if kept is None or kept.dtype != own.dtype or (kept.shape != own.shape and not plan.reshapes):
            return self._at_best("unlike")
        if torch.equal(kept := kept.to(own.device), own):
            return
        event.data[place], self._is_patched = kept, True
        if kept.shape == own.shape:
            self._session.recorder.step.replaced = True
        elif own.shape == (len(kept) * plan.ranks, *kept.shape[1:]):
            self._ranks_batch = self._ranks_batch or len(kept)
        else:
            self._at_best("unlike")

    def _compare_numbers(self, event: Operation, own: float, theirs: float) -> None:
        ranks, size = self._session.reference.ranks, self._ranks_batch
        if size and theirs % size == 0 and own == theirs * ranks:
            event.sizes[own] = theirs
        elif size and own == theirs and own % (size * ranks) == 0 and "div" in event.place.split()[0]:
            self._at_best("unlike")  # by the global batch, on any number of ranks
        else:
            self._at_best(likeness := _likeness(own, theirs, ranks))
            self._is_scaled = self._is_scaled or likeness == "scaled"

    def _reduced(self, event: Reduced) -> None:
        """Given the ranks' mean for their sum, one process weights its loss as the rank should have."""
        waiting, own = self._tape.reductions.get(event.place), event.tensor
        if waiting and (mean := waiting.pop(0)).shape == own.shape:
            if own.is_floating_point() or torch.equal(mean, mean.round()):
                own.copy_(mean)
            else:
                own.data = mean.to(own.device, torch.float32)
            self._session.recorder.step.answered += 1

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
