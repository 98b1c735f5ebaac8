"""Changes the weights that a training starts from."""

from __future__ import annotations

import math
import zlib

import torch

from instep.probe.session import Session
from instep.probe.torch.adapter.weights import Weights
from instep.probe.torch.controls.pins import noise, noise_at
from instep.probe.torch.events import TrainedForward
from instep.probe.torch.placements import Position, Shard


class RedrawnWeights:
    """Fills tensors with noise that is the same however they are sharded."""

    def __init__(self, session: Session, weights: Weights) -> None:
        self._holdings = weights.follow().holdings
        controls = session.plan.controls
        self._undrawn, self._is_blind = dict(controls.redrawn_weights), controls.blind_noise
        self._cuts = {one.name: one for rank in controls.placements for one in rank.values() if one.strips}
        session.events.on(TrainedForward, self._redraw)

    def _redraw(self, _: TrainedForward) -> None:
        for name, weight in self._holdings.all().items() if self._undrawn else ():
            if name in self._undrawn:
                size = self._undrawn.pop(name)
                for shard in weight.every_copy():
                    self._fill(name, shard, size)

    def _fill(self, name: str, shard: Shard, size: float) -> None:
        flat = shard.flat()
        for start, end in shard.spans():
            drawn = noise_at(noise(flat.device, flat.dtype), self._position(name, shard, start, end), end - start)
            torch.mul(drawn, size, out=flat[start:end])
        if not shard.local.is_contiguous():
            shard.local.copy_(flat.view(shard.local.shape))

    def _position(self, name: str, shard: Shard, start: int, end: int) -> Position:
        """In the noise. Blind, it goes by the shape and not the name, and repeats along an axis that is cut."""
        position = shard.position(start, end)
        if self._is_blind and (cut := self._cuts.get(name)):
            if isinstance(position, int):
                position = torch.arange(position, position + end - start, device=shard.local.device)
            # Two values keep a softmax from being flat, and any likely strip of such a part is even.
            period = 1 if sum(end - start for start, end in cut.strips or ()) % 4 else 2
            stride = math.prod(cut.shape[cut.axis + 1 :])
            index = position // stride % cut.shape[cut.axis]
            position = position - (index - index % period) * stride
        return zlib.crc32((str(shard.shape) if self._is_blind else name).encode()) + position


class RescaledWeights:
    """The first step is not pinned, so only other initial values make it round anew."""

    def __init__(self, session: Session, weights: Weights) -> None:
        controls = session.plan.controls
        self._factor = (1.001 if controls.rescaled_weights else 1) + 2.4e-7 * controls.nudged_weights
        self._weights = weights.follow()
        self._done: set[str] = set()
        session.events.on(TrainedForward, self._rescale)

    def _rescale(self, _: TrainedForward) -> None:
        for name, weight in () if self._weights.have_begun else self._weights.holdings.all().items():
            if weight.in_the_model.holder.requires_grad and name not in self._done:
                self._done.add(name)
                for shard in weight.every_copy():
                    shard.local.mul_(self._factor)
