"""Keeps a tape of each backward pass for a replay."""

from __future__ import annotations

from instep.probe.session import Session
from instep.probe.torch import generators
from instep.probe.torch.events import Backward, BackwardEnded, Batch, Operation, Reduced, Updated, UpdateSkipped
from instep.probe.torch.tape import Operands, Tape

_MOST_BYTES = 256 * 2**20  # of one tape


class TapeObserver:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._number = self._first_of_step = 0
        self._begin()
        on = session.events.on
        on(Batch, self._batch)
        on(Reduced, self._reduced)
        on(Operation, self._operation)
        on(Backward, self._save)
        on(BackwardEnded, lambda _: self._begin())
        on(Updated, self._updated)
        on(UpdateSkipped, self._skipped)

    def _begin(self) -> None:
        self._tape, self._bytes = Tape([generators.States.now()]), 0
        self._states: generators.TorchStates = []

    def _batch(self, _: Batch) -> None:
        self._tape.generators.append(generators.States.now())
        self._tape.reductions.clear()

    def _reduced(self, event: Reduced) -> None:
        values = event.tensor.double().cpu() / (self._session.recorder.world if event.is_a_sum else 1)
        self._tape.reductions.setdefault(event.place, []).append(values)

    def _operation(self, event: Operation) -> None:
        before, self._states = self._states, generators.of_torch()
        moved = None if generators.are_same(before, self._states) else self._states
        operands = Operands([], event.numbers, event.activations, moved)
        for tensor in event.data:
            fits = self._bytes + tensor.nbytes <= _MOST_BYTES
            self._bytes += tensor.nbytes * fits
            operands.data.append(tensor.to("cpu", copy=True) if fits else None)
        self._tape.operations[event.place] = operands

    def _save(self, _: Backward) -> None:
        self._tape.save(self._session.files, self._session.recorder.rank, self._number)
        self._number += 1

    def _updated(self, _: Updated) -> None:
        self._first_of_step = self._number
        self._tape.reductions.clear()  # of gradients

    def _skipped(self, _: UpdateSkipped) -> None:
        self._number = self._first_of_step
