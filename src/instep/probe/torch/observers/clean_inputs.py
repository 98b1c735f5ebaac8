"""Fingerprints a model's input as it was before the script mixed noise into it. Without a loader, that is the batch."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from instep.probe.session import Session
from instep.probe.torch import fingerprints
from instep.probe.torch.events import BackwardEnded, Draw, Forward, Prepared


class CleanInputObserver:
    def __init__(self, session: Session) -> None:
        self._recorder = session.recorder
        self._no_batches: Any = WeakIdKeyDictionary()  # drawn, or made from a tensor of the same shape
        self._kept: list[torch.Tensor] = []
        self._awaits_a_batch = False  # from a backward pass to the model's next call
        on = session.events.on
        on(Prepared, self._prepared)
        on(Draw, self._draw)
        on(Forward, self._forward)
        on(BackwardEnded, self._backward_ended)

    def _prepared(self, event: Prepared) -> None:
        alike = [tensor for tensor in event.data if tensor.shape == event.result.shape]
        if self._awaits_a_batch and not any(tensor is event.result for tensor in alike):
            self._kept += [tensor for tensor in alike if tensor not in self._no_batches]
            self._no_batches.update([(event.result, True)] * bool(alike))

    def _draw(self, event: Draw) -> None:
        if isinstance(event.value, torch.Tensor):
            self._no_batches[event.value] = True

    def _forward(self, event: Forward) -> None:
        kept, self._kept, self._awaits_a_batch = self._kept, [], False  # first, as a fingerprint calls torch too
        given = next(fingerprints.tensors_in(event.inputs), None)
        if event.with_gradients and given is not None and given in self._no_batches:
            marks = {fingerprints.of(tensor) for tensor in kept if tensor.shape == given.shape}
            self._recorder.step.clean_inputs += sorted(marks)

    def _backward_ended(self, _: BackwardEnded) -> None:
        self._kept, self._awaits_a_batch = [], True
