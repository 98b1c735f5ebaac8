"""Layers whose results depend on how the batch is split, and the running state that layers keep."""

from __future__ import annotations

import inspect
from typing import Any

from instep.probe.keras.adapter.replicas import Replicas
from instep.probe.keras.adapter.variables import Variables
from instep.probe.keras.patches import wrap
from instep.probe.session import Session
from instep.records.facts import including


def batchnorm_class(package: Any) -> type:
    return next(kind for kind in package.layers.BatchNormalization.__mro__ if "call" in vars(kind))  # type: ignore[no-any-return]


def install(session: Session, replicas: Replicas, variables: Variables, package: Any) -> None:
    facts = session.facts

    def batch_norm(original: Any, layer: Any, inputs: Any, training: Any = None, mask: Any = None) -> Any:
        if training is True and layer.trainable:
            buffers = (layer.moving_mean, layer.moving_variance) if replicas.show_tensors else ()
            names = [variables.name_of(buffer, weight=False) for buffer in buffers]
            if getattr(layer, "synchronized", False):
                facts.synchronized_batchnorm = True
                facts.synchronized_buffers = including(facts.synchronized_buffers, *names)
                facts.masked_batchnorm = facts.masked_batchnorm or mask is not None
            else:
                facts.batchnorm = True
                facts.batchnorm_buffers = including(facts.batchnorm_buffers, *names)
        return original(layer, inputs, training, mask)

    def add_weight(original: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
        variable = original(layer, *args, **kwargs)
        asked = inspect.signature(original).bind(layer, *args, **kwargs).arguments.get("trainable")
        if asked is False and "float" in str(variable.dtype) and not isinstance(layer, package.metrics.Metric):
            variables.buffers.append(variable)
        return variable

    def note_precision(original: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
        if layer.compute_dtype in ("float16", "bfloat16"):
            facts.precisions = including(facts.precisions, layer.compute_dtype)
        return original(layer, *args, **kwargs)

    wrap(batchnorm_class(package), "call", batch_norm)
    wrap(package.layers.Layer, "add_weight", add_weight if replicas.show_tensors else note_precision)
