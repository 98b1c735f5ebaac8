"""Controls on Keras's own classes: precision, compilation, BatchNorm, and dropout on torch."""

from __future__ import annotations

from typing import Any

from instep.probe.keras.adapter.layers import batchnorm_class
from instep.probe.keras.adapter.replicas import Replicas
from instep.probe.keras.events import StepEnded
from instep.probe.keras.patches import call_back, local_replica, module, trainer_class, wrap
from instep.probe.session import Session
from instep.records.facts import Applied


def keep_to_float32(session: Session, package: Any) -> None:
    def parse_name(original: Any, policy: Any, name: str) -> Any:
        if name.startswith("mixed_"):
            session.applied(Applied.NO_MIXED_PRECISION)
            return "float32", "float32"
        return original(policy, name)

    wrap(package.mixed_precision.Policy, "_parse_name", parse_name)


def turn_compiler_off(session: Session, package: Any) -> None:
    """On TensorFlow, `operations.turn_xla_off` does it, and this only says so."""

    def fit(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(model, "jit_compile", False):
            session.applied(Applied.NO_XLA)
        return original(model, *args, **kwargs)

    wrap(package.Model, "fit", fit)
    if package.backend.backend() == "torch":
        trainer = trainer_class()  # `load_model` minds a `compile` of Model's own
        wrap(trainer, "compile", lambda original, *a, **k: original(*a, **{**k, "jit_compile": False}))


def turn_dropout_off_on_torch(session: Session) -> None:
    def dropout(original: Any, inputs: Any, rate: float, *args: Any, **kwargs: Any) -> Any:
        if rate > 0:
            session.applied(Applied.NO_DROPOUT)
            rate = 0.0
        return original(inputs, rate, *args, **kwargs)

    wrap(module("keras.src.backend.torch.random"), "dropout", dropout)


def reset_statistics(session: Session) -> None:
    """Each replica's would otherwise leak into its evaluation, and pass for a wrong metric."""

    def reset(event: StepEnded) -> None:
        first = event.replica.first_buffers
        event.assigned.update({name: first[name] for name in session.facts.batchnorm_buffers if name in first})

    session.events.on(StepEnded, reset)


def ignore_the_batch(package: Any) -> None:
    """BatchNorm goes by its moving statistics, so that a sample's loss is the same on any replica."""

    def call(original: Any, layer: Any, inputs: Any, training: Any = None, mask: Any = None) -> Any:
        return original(layer, inputs, False, mask)

    wrap(batchnorm_class(package), "call", call)


class BatchNormByRank:
    """The reference normalises each replica's samples on their own, as the real job does."""

    def __init__(self, session: Session, replicas: Replicas, package: Any) -> None:
        self._session, self._replicas = session, replicas
        wrap(batchnorm_class(package), "call", self._call)

    def _call(self, original: Any, layer: Any, inputs: Any, training: Any = None, mask: Any = None) -> Any:
        if training is not True or not layer.trainable or getattr(layer, "synchronized", False):
            return original(layer, inputs, training, mask)
        plan = self._session.reference
        if not (plan.inputs and plan.ranks > 1 == self._replicas.world):
            return original(layer, inputs, training, mask)
        on_torch = hasattr(inputs, "grad_fn")
        bounds = self._bounds(len(inputs)) if on_torch else self._bounds_in_graph(inputs)
        shards = [slice(bounds[rank], bounds[rank + 1]) for rank in range(plan.ranks)]
        outputs = [original(layer, inputs[rows], training, None if mask is None else mask[rows]) for rows in shards]
        if on_torch:
            return module("torch").cat(outputs)
        return module("tensorflow").ensure_shape(module("tensorflow").concat(outputs, axis=0), inputs.shape)

    def _bounds(self, rows: int, place: int = 0) -> list[int]:
        """Where each of the candidate's replicas begins in the batch. A layer may see several rows per sample."""
        plan = self._session.reference
        batches = [ranks for step in plan.inputs for ranks in step]
        current = batches[min(self._replicas.local()[place].trained, len(batches) - 1)] if batches else []
        counts = [len(marks) for marks in current]
        counts = counts if sum(counts) else [1] * plan.ranks
        return [rows * sum(counts[:rank]) // sum(counts) for rank in range(len(counts) + 1)]

    def _bounds_in_graph(self, inputs: Any) -> Any:
        tf, place = module("tensorflow"), local_replica()
        like = tf.TensorSpec([self._session.reference.ranks + 1], tf.int64)

        def bounds(rows: Any) -> list[Any]:
            return [module("numpy").array(self._bounds(int(rows), place), "int64")]

        return call_back(bounds, [tf.shape(inputs)[0]], [like])[0]
