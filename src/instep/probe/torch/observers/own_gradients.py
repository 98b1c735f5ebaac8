"""Records each tensor's gradient as this rank computed it in the step's backward passes, before any reduction."""

from __future__ import annotations

import functools

import torch
from torch import nn

from instep.probe.session import Session
from instep.probe.torch.adapter.models import Models
from instep.probe.torch.adapter.weights import Weights
from instep.probe.torch.events import (
    Backward,
    BackwardEnded,
    Collective,
    HalfReduction,
    Operation,
    TrainedForward,
    Updated,
    UpdateSkipped,
)
from instep.probe.torch.sketches import HALF, Sketcher


class OwnGradientObserver:
    def __init__(self, session: Session, models: Models, weights: Weights) -> None:
        self._recorder, self._facts, self._models = session.recorder, session.facts, models
        self._hooked: dict[int, torch.Tensor] = {}
        self._sums, self._in_backward = Sketcher(), False
        weights.follow()
        on = session.events.on
        on(TrainedForward, self._hook_models)
        on(Operation, self._hook_operands)
        on(Backward, lambda _: setattr(self, "_in_backward", True))
        on(BackwardEnded, lambda _: setattr(self, "_in_backward", False))
        on(Collective, self._collective)
        on(HalfReduction, lambda _: setattr(self._facts, "half_reduction", True))
        on(UpdateSkipped, lambda _: setattr(self, "_sums", Sketcher()))
        on(Updated, self._updated)

    def _hook_models(self, _: TrainedForward) -> None:
        for name, tensor in self._models.parameters().items():
            if tensor.requires_grad and not nn.parameter.is_lazy(tensor):
                self._hook(name, tensor)

    def _hook_operands(self, event: Operation) -> None:
        """A sharded model computes with whole copies of its weights."""
        for tensor in event.weights:
            if id(tensor) not in self._hooked and (name := self._models.name_in_place(tensor)):
                self._hook(name, tensor)

    def _hook(self, name: str, tensor: torch.Tensor) -> None:
        if id(tensor) not in self._hooked:
            self._hooked[id(tensor)] = tensor
            tensor.register_hook(functools.partial(self._add, name))

    def _add(self, name: str, gradient: torch.Tensor | None) -> None:
        if self._in_backward and gradient is not None:
            self._sums.add(name, gradient)

    def _collective(self, event: Collective) -> None:
        if getattr(event.first_argument, "dtype", None) in HALF and event.first_argument.numel() > 1:
            self._facts.half_reduction = True

    def _updated(self, _: Updated) -> None:
        self._recorder.step.own, self._sums = self._sums.packed(), Sketcher()
