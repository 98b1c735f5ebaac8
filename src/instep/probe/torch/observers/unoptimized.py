"""Records the weights that change though no optimizer holds them, whenever their model is called."""

from __future__ import annotations

import torch
from torch import nn

from instep.probe.session import Session
from instep.probe.torch.adapter.models import Models
from instep.probe.torch.adapter.weights import Weights
from instep.probe.torch.compilers import is_real
from instep.probe.torch.events import Forward, Update
from instep.probe.torch.sketches import glance
from instep.records.trace import Used


class UnoptimizedObserver:
    def __init__(self, session: Session, models: Models, weights: Weights) -> None:
        self._recorder, self._models, self._weights = session.recorder, models, weights.follow()
        self._first: dict[int, tuple[torch.Tensor, float]] | None = None  # by id: the tensor, and a glance at it
        self._described: dict[int, tuple[nn.Module, str, dict[str, torch.Tensor]]] = {}
        self._last_call: dict[int, int] = {}
        session.events.on(Update, self._look_first)
        session.events.on(Forward, self._forward)

    def _look_first(self, _: Update) -> None:
        if self._first is None:
            tensors = [tensor for tensor in self._models.all_weights() if self._is_watched(tensor)]
            self._first = {
                id(tensor): (tensor, value) for tensor, value in zip(tensors, _glances(tensors), strict=True)
            }

    def _is_watched(self, tensor: torch.Tensor) -> bool:
        if id(tensor) in self._weights.held or nn.parameter.is_lazy(tensor) or not is_real(tensor.data):
            return False
        # A sharded model frees the memory of its whole copies.
        return bool(tensor.is_floating_point() and tensor.layout == torch.strided and tensor.untyped_storage().size())

    def _forward(self, event: Forward) -> None:
        module, step, first, held = event.module, self._recorder.steps, self._first, self._weights.held
        if not first or self._last_call.get(id(module)) == step:
            return
        if id(module) not in self._described:
            self._described[id(module)] = module, *self._models.describe(module)
        _, label, weights = self._described[id(module)]
        # A model in training may carry a copy that it never computes with.
        if not event.is_evaluation and any(id(tensor) in held for tensor in weights.values()):
            return
        self._last_call[id(module)] = step
        if watched := {name: t for name, t in weights.items() if id(t) in first and self._is_watched(t)}:
            now = zip(watched.items(), _glances(list(watched.values())), strict=True)
            changed = {name: [first[id(t)][1], value] for (name, t), value in now if value != first[id(t)][1]}
            self._recorder.write(Used(label, step, changed))


@torch.no_grad()
def _glances(tensors: list[torch.Tensor]) -> list[float]:
    return [float(glance(tensor).double().abs().sum().nan_to_num()) for tensor in tensors]
