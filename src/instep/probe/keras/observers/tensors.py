"""Records each named tensor's start, gradient and update, and the buffers."""

from __future__ import annotations

import zlib
from typing import Any

import numpy as np

from instep.probe.keras.adapter.replicas import Replica
from instep.probe.keras.events import BuffersSeen, Clipping, StepEnded, Update, Updated
from instep.probe.keras.sketches import size_of, sketches
from instep.probe.session import Session


class TensorObserver:
    def __init__(self, session: Session) -> None:
        self._facts = session.facts
        self._left: dict[tuple[Replica, str], int | None] = {}  # a checksum of each weight as its last step left it
        on = session.events.on
        on(BuffersSeen, self._buffers_seen)
        on(Clipping, self._clipping)
        on(Update, self._update)
        on(Updated, self._updated)
        on(StepEnded, self._step_ended)

    def _buffers_seen(self, event: BuffersSeen) -> None:
        step = event.replica.recorder.step
        step.start.update(sketches(event.buffers))
        step.shapes.update({name: list(values.shape) for name, values in event.buffers.items()})

    def _clipping(self, event: Clipping) -> None:
        self._facts.clips = True
        event.replica.recorder.step.before_clipping = sketches(event.gradients, event.factor)

    def _update(self, event: Update) -> None:
        step = event.replica.recorder.step
        step.gradient = sketches(event.gradients)
        if step.before_clipping == step.gradient:
            step.before_clipping = {}
        for name, values in event.weights.items():
            key = event.replica, name
            if key not in self._left:
                self._left[key] = None
                step.size[name], step.shapes[name] = size_of(values), list(values.shape)
                step.start.update(sketches({name: values}))
            elif self._left[key] not in (None, _checksum(values)):
                step.moved.update(sketches({name: values}))

    def _updated(self, event: Updated) -> None:
        before, gradients, step = event.update.weights, event.update.gradients, event.update.replica.recorder.step
        step.update = sketches({name: (event.weights[name] - before[name]) * gradients[name] for name in gradients})
        step.buffer = sketches(event.buffers)

    def _step_ended(self, event: StepEnded) -> None:
        for name, values in event.weights.items():
            self._left[event.replica, name] = _checksum(event.assigned.get(name, values))


def _checksum(values: Any) -> int:
    return zlib.crc32(np.asarray(values).tobytes())
