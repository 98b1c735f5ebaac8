"""Which tensors each optimizer trains, under which names, and what the buffers held at first."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from instep.probe import pins
from instep.probe.hooks import wrap
from instep.probe.session import Session
from instep.probe.torch.adapter.holdings import Holdings, Weight
from instep.probe.torch.adapter.models import Models
from instep.probe.torch.events import Backward, Forward, TrainedForward, Update, Updated, WrappedInDdp


@dataclass(frozen=True, eq=False)
class Trained:
    weight: Weight
    size: float  # at its first update


class Weights:
    """It costs nothing until a control or an observer asks it to `follow`, before that one listens for itself."""

    def __init__(self, session: Session, models: Models) -> None:
        self._events, self._models = session.events, models
        self._whole_sizes = session.plan.controls.whole_sizes
        self.holdings = Holdings(session, models)
        self.stepping: list[Trained] = []  # those of the optimizer whose turn it is
        self.stale = 0  # how many more it holds, which belong to no model
        self.held: set[int] = set()  # by any optimizer
        self.addresses: set[int] = set()  # of the trained tensors' memory
        self.first_buffers: dict[str, torch.Tensor] = {}  # after the update that follows, only BatchNorm's have values
        self.have_begun = False  # an optimizer has had a turn with some of them
        self._trained: dict[int, list[Trained]] = {}  # by the id of their holder
        self._bystanders: dict[int, nn.Module] = {}
        self._has_new_buffers = False
        self._following = False

    def follow(self) -> Weights:
        if not self._following:
            self._following = True
            wrap(torch.optim.Optimizer, "add_param_group", self._hold)
            self._events.on(WrappedInDdp, self._wrapped_in_ddp)
            self._events.on(Forward, self._forward)
            self._events.on(Backward, self._backward)
            self._events.on(Update, self._update)
            self._events.on(Updated, self._updated)
        return self

    def _hold(self, original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        self.held.update(id(tensor) for settings in optimizer.param_groups for tensor in settings["params"])

    def _wrapped_in_ddp(self, _: WrappedInDdp) -> None:
        if not self.have_begun:
            self.first_buffers.clear()  # DDP has just broadcast them, so an earlier trial call doesn't count

    def _forward(self, event: Forward) -> None:
        module = event.module
        if not event.with_gradients or not any(tensor.requires_grad for tensor in module.parameters()):
            self._bystanders[id(module)] = module  # named later, so that the trained model keeps the plain names
            return
        self._models.adopt(module)
        self._keep_first_buffers()
        self._events.send(TrainedForward(module))

    def _backward(self, _: Backward) -> None:
        if not self.have_begun:
            for module in self._bystanders.values():
                self._models.adopt(module)
            self._keep_first_buffers()
        self._bystanders.clear()

    def _keep_first_buffers(self) -> None:
        for name, tensor in self._models.buffers().items():
            if name not in self.first_buffers and not nn.parameter.is_lazy(tensor):
                self.first_buffers[name], self._has_new_buffers = tensor.detach().clone(), True

    def _update(self, event: Update) -> None:
        models, trained = self._models, self._trained
        held = [tensor for settings in event.optimizer.param_groups for tensor in settings["params"]]
        fresh = [(place, tensor) for place, tensor in enumerate(held) if id(tensor) not in trained]
        models.name_all(tensor for _, tensor in fresh if tensor.grad is not None)
        self.stale = 0
        for place, tensor in fresh:
            has_gradient = tensor.grad is not None
            weights = self.holdings.of(tensor, f"optimizer{event.number}.{place}" if has_gradient else None)
            if weights and (has_gradient or tensor.requires_grad):
                trained[id(tensor)] = [Trained(weight, self._size(weight)) for weight in weights]
                if type(tensor.data) is torch.Tensor:
                    self.addresses.add(tensor.data_ptr())
            elif not (weights or models.name_of(tensor)):
                self.stale += 1
        self.stepping = [one for tensor in held for one in trained.get(id(tensor), ())]
        self.have_begun = self.have_begun or bool(self.stepping or models.parameters() or self.first_buffers)

    def _size(self, weight: Weight) -> float:
        return self._whole_sizes.get(weight.name) or pins.size(weight.values().rms())

    def _updated(self, _: Updated) -> None:
        if self._has_new_buffers:
            kept, self._has_new_buffers = set(self._models.batchnorm_buffers()), False
            self.first_buffers = {name: t if name in kept else t.new_empty(0) for name, t in self.first_buffers.items()}
