"""Pinned weights: after each step a tensor is set to its initial value plus a perturbation known in advance."""

from __future__ import annotations

import functools
import zlib
from typing import Any

import torch

from instep.probe.torch.sketches import CHUNK, Shard, Sketcher, is_sharded, random_integers
from instep.records.plan import Plan

_NOISE_PERIOD = 131_071
_PERTURBATION = 0.01  # of the tensor's RMS
_SIZE_OF_ZEROS = 0.1  # stands in for the RMS of a tensor that starts at zero
_NUDGE = 2e-5  # of the perturbation, which makes it about an ulp of the weights
_GLANCE = 16


@functools.cache
def _noise(device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    uniform = (random_integers(_NOISE_PERIOD, 2**16, seed=3).float() - 2**15) * (3**0.5 / 2**15)
    return uniform.repeat(2).to(device, dtype)


@functools.cache
def _scratch(device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(CHUNK, device=device, dtype=dtype)


def redraw(name: str, tensor: Any, size: float) -> None:
    """Fills a tensor with noise that is the same however it is sharded."""
    shard = Shard.of(tensor.data)
    flat = shard.flat()
    for start, end in shard.spans():
        at = (zlib.crc32(name.encode()) + shard.offset + start) % _NOISE_PERIOD
        torch.mul(_noise(flat.device, flat.dtype)[at : at + end - start], size, out=flat[start:end])


class Pin:
    def __init__(self, name: str, tensor: Any, plan: Plan) -> None:
        self.name, self.tensor, self._seed = name, tensor, plan.controls.pin_seed
        shard = Shard.of(tensor)
        self._initial = shard.flat().clone()
        squares = torch.zeros((), dtype=torch.float64, device=self._initial.device)
        for start, end in shard.spans():
            squares += self._initial[start:end].double().square().sum()
        if is_sharded(tensor):
            for dimension, placement in enumerate(tensor.placements):
                if placement.is_shard():
                    torch.distributed.all_reduce(squares, group=tensor.device_mesh.get_group(dimension))
        self.size = (float(squares) / max(1, tensor.numel())) ** 0.5 or _SIZE_OF_ZEROS
        self._amplitude = self.size * _PERTURBATION * (1 + _NUDGE * plan.controls.nudged_weights)
        self._shift: int | None = None
        self._glance: torch.Tensor | None = None

    def advance(self, step: int, gradient: torch.Tensor | None, updates: Sketcher) -> None:
        """Sketches what the optimizer did to the tensor, then pins it for the next step."""
        shard = Shard.of(self.tensor.data)
        flat = shard.flat()
        slope = None if gradient is None else Shard.of(gradient).flat()
        noise, scratch = _noise(flat.device, flat.dtype), _scratch(flat.device, flat.dtype)
        shift = zlib.crc32(f"{self._seed} {step} {self.name}".encode())
        updates.open(self.name, flat.device)
        for start, end in shard.spans():
            weights, initial, position = flat[start:end], self._initial[start:end], shard.offset + start
            if slope is not None:
                change = scratch[: end - start]
                if self._shift is None:
                    torch.sub(weights, initial, out=change)
                else:
                    at = (self._shift + position) % _NOISE_PERIOD
                    torch.add(initial, noise[at : at + end - start], alpha=self._amplitude, out=change)
                    torch.sub(weights, change, out=change)
                updates.add_span(self.name, change.mul_(slope[start:end]), position, 1 / shard.copies)
            at = (shift + position) % _NOISE_PERIOD
            torch.add(initial, noise[at : at + end - start], alpha=self._amplitude, out=weights)
        if not shard.local.is_contiguous():
            shard.local.copy_(flat.view(shard.local.shape))
        self._shift, self._glance = shift, self._look()

    def has_moved(self) -> bool:
        """Whether the script changed the tensor after it was pinned, judging by a few elements."""
        return self._glance is not None and not torch.equal(self._glance, self._look())

    def _look(self) -> torch.Tensor:
        flat = Shard.of(self.tensor).flat()
        return flat[:: flat.numel() // _GLANCE | 1].clone()
