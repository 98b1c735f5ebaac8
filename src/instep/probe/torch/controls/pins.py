"""Sets each trained tensor, after its step, to its initial value plus a perturbation known in advance."""

from __future__ import annotations

import functools

import torch

from instep.probe import pins
from instep.probe.session import Session
from instep.probe.torch.adapter.weights import Trained, Weights
from instep.probe.torch.events import Overwriting, SeeChange, Stepped, Update
from instep.probe.torch.placements import CHUNK, Position
from instep.probe.torch.sketches import random_integers
from instep.records.plan import Controls


class Pins:
    def __init__(self, session: Session, weights: Weights) -> None:
        self._session, self._weights = session, weights.follow()
        self._pins: dict[Trained, Pin] = {}
        session.events.on(Update, self._keep_initial_values)
        session.events.on(Stepped, self._pin)

    def _keep_initial_values(self, _: Update) -> None:
        for trained in self._weights.stepping:
            if trained not in self._pins:
                self._pins[trained] = Pin(trained, self._session.plan.controls)

    @torch.no_grad()
    def _pin(self, event: Stepped) -> None:
        for trained in self._weights.stepping:
            self._pins[trained].advance(event.step, self._session.events.send(Overwriting(trained.weight.name)).see)


class Pin:
    def __init__(self, trained: Trained, controls: Controls) -> None:
        self._trained, self._controls = trained, controls
        self._initial = trained.weight.values().flat().clone()
        self._amplitude = pins.amplitude(trained.size, controls)
        self._shift: int | None = None

    def advance(self, step: int, see: SeeChange | None = None) -> None:
        """Shows what the optimizer did to the tensor, then pins it for the next step."""
        shard = self._trained.weight.values()
        flat = shard.flat()
        table, scratch = noise(flat.device, flat.dtype), _scratch(flat.device, flat.dtype)
        shift = pins.noise_start(self._trained.weight.name, step, self._controls)
        for start, end in shard.spans():
            weights, initial, position = flat[start:end], self._initial[start:end], shard.position(start, end)
            if see is not None:
                change = scratch[: end - start]
                if self._shift is None:
                    torch.sub(weights, initial, out=change)
                else:
                    before = noise_at(table, self._shift + position, end - start)
                    torch.add(initial, before, alpha=self._amplitude, out=change)
                    torch.sub(weights, change, out=change)
                see(change, start, position)
            torch.add(initial, noise_at(table, shift + position, end - start), alpha=self._amplitude, out=weights)
        if not shard.local.is_contiguous():
            shard.local.copy_(flat.view(shard.local.shape))
        self._shift = shift


@functools.cache
def noise(device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """Two periods of it, so that a chunk can start anywhere in the first."""
    uniform = (random_integers(pins.NOISE_PERIOD, 2**16, seed=3).float() - 2**15) * (3**0.5 / 2**15)
    return uniform.repeat(2).to(device, dtype)


def noise_at(table: torch.Tensor, position: Position, count: int) -> torch.Tensor:
    at = position % pins.NOISE_PERIOD
    return table[at : at + count] if isinstance(at, int) else table[at]


@functools.cache
def _scratch(device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(CHUNK, device=device, dtype=dtype)
