"""Layers whose results depend on how the batch is split, and the precision that they compute in."""

from __future__ import annotations

import inspect
from typing import Any

from instep.probe import recorder
from instep.probe.keras import replicas, variables
from instep.probe.keras.patches import call_back, local_replica, module, wrap


def install(package: Any) -> None:
    batchnorm = next(kind for kind in package.layers.BatchNormalization.__mro__ if "call" in vars(kind))
    wrap(batchnorm, "call", _batch_norm)
    if not recorder.current().plan.controls.pinned_weights:
        return

    def add_weight(original: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
        variable = original(layer, *args, **kwargs)
        asked = inspect.signature(original).bind(layer, *args, **kwargs).arguments.get("trainable")
        if asked is False and "float" in str(variable.dtype) and not isinstance(layer, package.metrics.Metric):
            variables.buffers.append(variable)
        return variable

    wrap(package.layers.Layer, "add_weight", add_weight)
    wrap(package.mixed_precision.Policy, "_parse_name", _in_float32)


def _in_float32(original: Any, policy: Any, name: str) -> Any:
    if name.startswith("mixed_"):
        replicas.add_to_fact("controls", "mixed precision off")
        return "float32", "float32"
    return original(policy, name)


def _batch_norm(original: Any, layer: Any, inputs: Any, training: Any = None, mask: Any = None) -> Any:
    if training is not True or not layer.trainable:
        return original(layer, inputs, training, mask)
    this = recorder.current()
    buffers = (layer.moving_mean, layer.moving_variance) if this.plan.controls.pinned_weights else ()
    names = [variables.name_of(buffer, weight=False) for buffer in buffers]
    if getattr(layer, "synchronized", False):
        replicas.fact("synchronized_batchnorm")
        for name in names:
            replicas.add_to_fact("synchronized_buffers", name)
        if mask is not None:
            replicas.fact("masked_batchnorm")
        return original(layer, inputs, training, mask)
    replicas.fact("batchnorm")
    for name in names:
        replicas.add_to_fact("batchnorm_buffers", name)
    if not (
        this.plan.controls.pinned_weights and this.guide.get("inputs") and this.guide["ranks"] > 1 == replicas.world()
    ):
        return original(layer, inputs, training, mask)
    # The reference normalises each replica's samples on their own, as the real job does.
    on_torch = hasattr(inputs, "grad_fn")
    bounds = _bounds(len(inputs)) if on_torch else _bounds_in_graph(inputs)
    shards = [slice(bounds[rank], bounds[rank + 1]) for rank in range(this.guide["ranks"])]
    outputs = [original(layer, inputs[rows], training, None if mask is None else mask[rows]) for rows in shards]
    if on_torch:
        return module("torch").cat(outputs)
    return module("tensorflow").ensure_shape(module("tensorflow").concat(outputs, axis=0), inputs.shape)


def _bounds(rows: int, place: int = 0) -> list[int]:
    """Where each of the candidate's replicas begins in the batch. A layer may see several rows per sample."""
    guide = recorder.current().guide
    batches = [ranks for step in guide["inputs"] for ranks in step]
    counts = (
        [len(marks) for marks in batches[min(replicas.local()[place].trained, len(batches) - 1)]] if batches else []
    )
    counts = counts if sum(counts) else [1] * guide["ranks"]
    return [rows * sum(counts[:rank]) // sum(counts) for rank in range(len(counts) + 1)]


def _bounds_in_graph(inputs: Any) -> Any:
    tf, place = module("tensorflow"), local_replica()
    like = tf.TensorSpec([recorder.current().guide["ranks"] + 1], tf.int64)
    as_array = module("numpy").array
    return call_back(lambda rows: [as_array(_bounds(int(rows), place), "int64")], [tf.shape(inputs)[0]], [like])[0]
