"""Within a step, a sample's random numbers come from its fingerprint, wherever in the batch it stands."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from instep.probe.keras.adapter.replicas import Replica, Replicas
from instep.probe.keras.events import Draw
from instep.probe.keras.patches import call_back, local_replica, module, wrap
from instep.probe.session import Session
from instep.records.facts import Applied


def seed_noise(session: Session, replicas: Replicas) -> None:
    """On TensorFlow, whose dropout draws with the same operations."""

    def replace(event: Draw) -> None:
        if (method := event.numpy_method) is None:
            return
        tf, replica = module("tensorflow"), replicas.local()[local_replica()]
        session.applied(Applied.SEEDED_NOISE)

        def draw(shape: Any) -> list[Any]:
            return [_by_sample(session, replica, event.operation, method, shape)]

        values = call_back(draw, [tf.shape(event.value)], [tf.TensorSpec(event.value.shape, tf.float64)])[0]
        event.value, event.is_matched = tf.cast(values, event.value.dtype), True

    session.events.on(Draw, replace)


def seed_dropout_on_torch(session: Session, replicas: Replicas) -> None:
    def dropout(original: Any, inputs: Any, rate: float, noise_shape: Any = None, seed: Any = None) -> Any:
        if not (0 < rate < 1 and replicas.are_declared and replicas.local()[0].batch):
            return original(inputs, rate, noise_shape, seed)
        asked = tuple(inputs.shape if noise_shape is None else noise_shape)
        shape = [inputs.shape[axis - len(asked)] if size is None else size for axis, size in enumerate(asked)]
        kept = _by_sample(session, replicas.local()[0], "keras.random.dropout", "random_sample", shape) >= rate
        return inputs / (1 - rate) * inputs.new_tensor(kept)

    wrap(module("keras.src.backend.torch.random"), "dropout", dropout)


def _by_sample(session: Session, replica: Replica, operation: str, method: str, shape: Sequence[int]) -> Any:
    marks, call = replica.served.marks if replica.served else [], replica.draws()
    if len(shape) and shape[0] == len(marks):
        rows = [getattr(np.random.RandomState([mark, *call]), method)(shape[1:]) for mark in marks]
        return np.array(rows, np.float64).reshape(shape)
    if np.prod(shape) > 1:  # it may still depend on the batch, in a way that can't be told
        session.unmatched(operation)
    return np.array(getattr(np.random.RandomState(call), method)(shape), np.float64)
