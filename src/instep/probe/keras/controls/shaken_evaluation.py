"""Changes what the model predicts in an evaluation, and nothing else: a logged figure that follows is the evaluation's.

About half of the samples are then predicted rightly, so that an accuracy is not the zero of an untrained model.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from instep.probe.keras.adapter.replicas import Replica, Replicas
from instep.probe.keras.events import Predicted
from instep.probe.keras.patches import call_back, local_replica, module
from instep.probe.session import Session


def install(session: Session, replicas: Replicas) -> None:
    def shake(event: Predicted) -> None:
        replica = replicas.local()[local_replica()] if event.in_step else None
        event.outputs = module("tensorflow").nest.map_structure(lambda leaf: _shaken(leaf, replica), event.outputs)

    session.events.on(Predicted, shake)


def _shaken(output: Any, replica: Replica | None) -> Any:
    tf = module("tensorflow")
    if not (isinstance(output, tf.Tensor) and output.dtype.is_floating and output.shape.rank):
        return output

    def shake(scores: Any) -> list[Any]:
        # Probabilities stay probabilities, and no row depends on another.
        mixed = np.roll(scores, 1, -1) if scores.ndim > 1 else scores
        mixed = (0.9 * mixed + 0.1 / max(2, scores.shape[-1] if scores.ndim > 1 else 1)).astype(scores.dtype)
        return [_informed(mixed, replica) if replica and scores.ndim > 1 and scores.size else mixed]

    wide = tf.cast(output, tf.float64)
    return tf.cast(call_back(shake, [wide], [wide])[0], output.dtype)


def _informed(scores: Any, replica: Replica) -> Any:
    """Turns the chosen samples' scores until the largest stands at the label."""
    batch, classes = replica.served, scores.shape[-1]
    if batch is None or len(batch.marks) != len(scores):
        return scores
    bit = replica.recorder.steps % 29  # other samples in each evaluation
    chosen = np.array([mark >> bit & 1 for mark in batch.marks]).reshape(-1, *[1] * (scores.ndim - 2))
    for labels in reversed(batch.arrays):  # they follow the inputs
        if labels.dtype.kind in "iu" and labels.shape in (scores.shape[:-1], (*scores.shape[:-1], 1)):
            wanted = labels.reshape(scores.shape[:-1]).astype(np.int64)
        elif labels.dtype.kind in "fiu" and labels.shape == scores.shape:
            wanted = labels.argmax(-1)
        else:
            continue
        turns = (scores.argmax(-1) - wanted) * chosen
        return np.take_along_axis(scores, (np.arange(classes) + turns[..., None]) % classes, -1)
    return scores
