"""Sees each weight's gradient as a backward pass makes it, before it is added to others or reduced."""

from __future__ import annotations

import functools

import torch
from torch import nn

from instep.probe.session import Session
from instep.probe.torch.adapter.models import Models
from instep.probe.torch.events import Backward, BackwardEnded, Gradient, Operation, TrainedForward


class Gradients:
    def __init__(self, session: Session, models: Models) -> None:
        self._send, self._models = session.events.send, models
        self._hooked: dict[int, torch.Tensor] = {}
        self._in_backward = False
        on = session.events.on
        on(TrainedForward, self._hook_models)
        on(Backward, lambda _: setattr(self, "_in_backward", True))
        on(BackwardEnded, lambda _: setattr(self, "_in_backward", False))
        if session.events.is_heard(Operation):
            on(Operation, self._hook_operands)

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
            tensor.register_hook(functools.partial(self._made, name))

    def _made(self, name: str, gradient: torch.Tensor | None) -> None:
        if self._in_backward and gradient is not None:
            self._send(Gradient(name, gradient))
