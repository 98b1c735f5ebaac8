"""Sets each trained tensor, after its step, to its initial value plus a perturbation known in advance."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from instep.probe import pins
from instep.probe.keras.adapter.replicas import Replica
from instep.probe.keras.events import StepEnded, Update
from instep.probe.keras.sketches import size_of
from instep.probe.session import Session


class Pins:
    def __init__(self, session: Session) -> None:
        self._controls = session.plan.controls
        self._initial: dict[tuple[Replica, str], tuple[Any, float]] = {}  # the values, and the perturbation's amplitude
        session.events.on(Update, self._keep_initial_values)
        session.events.on(StepEnded, self._pin)

    def _keep_initial_values(self, event: Update) -> None:
        for name, values in event.weights.items():
            if (event.replica, name) not in self._initial:
                self._initial[event.replica, name] = np.array(values), pins.amplitude(size_of(values), self._controls)

    def _pin(self, event: StepEnded) -> None:
        for name in event.weights:
            initial, amplitude = self._initial[event.replica, name]
            shifted = np.roll(_noise(), -pins.noise_start(name, event.step, self._controls))
            noise = np.resize(shifted, initial.size).reshape(initial.shape)
            event.assigned[name] = np.asarray(initial + noise * np.float32(amplitude), dtype=initial.dtype)


@functools.cache
def _noise() -> Any:
    integers = np.random.RandomState(3).randint(2**16, size=pins.NOISE_PERIOD)
    return ((integers - 2**15) * (3**0.5 / 2**15)).astype(np.float32)
