"""Sees what a model predicts outside training, on TensorFlow."""

from __future__ import annotations

import threading
from typing import Any

import numpy as np
import tensorflow as tf

from instep.probe.keras.adapter.replicas import Replicas
from instep.probe.keras.backends import is_data
from instep.probe.keras.events import Predicted
from instep.probe.keras.patches import module, wrap
from instep.probe.keras.samples import Batch
from instep.probe.session import Session


class Predictions:
    def __init__(self, session: Session, replicas: Replicas, package: Any) -> None:
        self._session, self._replicas = session, replicas
        self._thread = threading.local()  # each replica is traced in its own
        wrap(package.Model, "__call__", self._call)

    def _call(self, original: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if getattr(self._thread, "in_model", False):
            return original(model, *args, **kwargs)
        self._thread.in_model = True
        try:
            outputs = original(model, *args, **kwargs)
        finally:
            self._thread.in_model = False
        if kwargs.get("training") is True or module("tensorflow.python.eager.record").could_possibly_record():
            return outputs
        if self._replicas.in_step or self._evaluates_by_itself(model, args[:1]):
            return self._session.events.send(Predicted(self._replicas.in_step, outputs)).outputs
        return outputs

    def _evaluates_by_itself(self, model: Any, inputs: Any) -> bool:
        """Without the strategy. Not in a graph, which may be one that the script exports."""
        has_trained = self._replicas.are_declared and self._session.recorder.steps and model.trainable_weights
        if not (has_trained and tf.executing_eagerly()):
            return False
        leaves = [leaf for leaf in tf.nest.flatten(inputs) if is_data(leaf) or isinstance(leaf, np.ndarray)]
        if not (batch := Batch.of([np.atleast_1d(leaf) for leaf in leaves])).rows:
            return False
        for replica in self._replicas.local():
            replica.passes.add(batch, training=False)
            replica.recorder.evaluated = True
        return True
