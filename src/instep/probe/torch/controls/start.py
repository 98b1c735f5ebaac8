"""Changes the weights that a training starts from."""

from __future__ import annotations

import zlib

import torch
from torch import nn

from instep.probe.pins import NOISE_PERIOD
from instep.probe.session import Session
from instep.probe.torch.adapter.models import Models
from instep.probe.torch.adapter.weights import Weights
from instep.probe.torch.controls.pins import noise
from instep.probe.torch.events import TrainedForward
from instep.probe.torch.sketches import Shard


class RedrawnWeights:
    """Fills tensors with noise that is the same however they are sharded."""

    def __init__(self, session: Session, models: Models, weights: Weights) -> None:
        self._models = models
        self._undrawn = dict(session.plan.controls.redrawn_weights)
        weights.follow()
        session.events.on(TrainedForward, self._redraw)

    def _redraw(self, _: TrainedForward) -> None:
        for name, tensor in self._models.parameters().items() if self._undrawn else ():
            if name in self._undrawn:
                shard, size = Shard.of(tensor.data), self._undrawn.pop(name)
                flat = shard.flat()
                for start, end in shard.spans():
                    at = (zlib.crc32(name.encode()) + shard.offset + start) % NOISE_PERIOD
                    torch.mul(noise(flat.device, flat.dtype)[at : at + end - start], size, out=flat[start:end])


class RescaledWeights:
    """The first step is not pinned, so only other initial values make it round anew."""

    def __init__(self, session: Session, models: Models, weights: Weights) -> None:
        controls = session.plan.controls
        self._factor = (1.001 if controls.rescaled_weights else 1) + 2.4e-7 * controls.nudged_weights
        self._models, self._weights = models, weights.follow()
        self._done: set[int] = set()
        session.events.on(TrainedForward, self._rescale)

    def _rescale(self, _: TrainedForward) -> None:
        for tensor in () if self._weights.have_begun else self._models.parameters().values():
            if tensor.requires_grad and id(tensor) not in self._done and not nn.parameter.is_lazy(tensor):
                self._done.add(id(tensor))
                tensor.data.mul_(self._factor)
