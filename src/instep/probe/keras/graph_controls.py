"""Controls on TensorFlow's operations, so that legitimate differences between the sides don't look like faults."""

from __future__ import annotations

import functools
import inspect
import sys
import zlib
from typing import Any

import numpy as np
import tensorflow as tf

from instep.probe import frames, recorder
from instep.probe.keras import graph, replicas
from instep.probe.keras.patches import call_back, local_replica, module, wrap

_OPS = "tensorflow.python.ops"
# By operation: the NumPy method that draws in its place, if there is one.
_DRAWS = {
    "gen_random_ops": {
        "random_uniform": "random_sample",
        "random_standard_normal": "standard_normal",
        "random_uniform_int": None,
        "truncated_normal": None,
        "random_shuffle": None,
        "multinomial": None,
        "random_gamma": None,
    },
    "gen_stateless_random_ops_v2": {
        "stateless_random_uniform_v2": "random_sample",
        "stateless_random_normal_v2": "standard_normal",
        "stateless_random_uniform_int_v2": None,
        "stateless_truncated_normal_v2": None,
        "stateless_shuffle": None,
        "stateless_random_gamma_v3": None,
    },
}

_in_dropout = False


def install() -> None:
    plan = recorder.current().plan
    wrap(module(f"{_OPS}.nn_ops"), "_dropout", _dropout)
    for name, operations in _DRAWS.items():
        for operation, method in operations.items():
            wrap(module(f"{_OPS}.{name}"), operation, functools.partial(_draw, operation, method))
    if not plan.controls.pinned_weights:
        return
    wrap(module("tensorflow.python.eager.polymorphic_function.polymorphic_function").Function, "__init__", _without_xla)
    tf.config.experimental.enable_tensor_float_32_execution(False)
    for namespace in (tf.nn, tf.compat.v2.nn):
        wrap(namespace.experimental, "stateless_dropout", _seeded_dropout)
        if plan.controls.smooth_kinks:
            wrap(namespace, "relu", _relu)
    if plan.controls.smooth_kinks:
        wrap(module(f"{_OPS}.gen_nn_ops"), "max_pool", _max_pool)


def _without_xla(original: Any, function: Any, *args: Any, **kwargs: Any) -> None:
    """A compiled step can't call back into Python."""
    original(function, *args, **{**kwargs, "jit_compile": kwargs.get("jit_compile") and None})


def _dropout(original: Any, x: Any, rate: Any, *args: Any, **kwargs: Any) -> Any:
    global _in_dropout
    if not (isinstance(rate, (int, float)) and rate == 0):
        replicas.fact("dropout")
        if recorder.current().plan.controls.pinned_weights:
            replicas.add_to_fact("controls", "dropout off")
            return tf.convert_to_tensor(x)
    _in_dropout = True
    try:
        return original(x, rate, *args, **kwargs)
    finally:
        _in_dropout = False


def _seeded_dropout(original: Any, x: Any, rate: Any, seed: Any, *args: Any, **kwargs: Any) -> Any:
    if graph.in_step():
        replica = replicas.local()[local_replica()]
        call_back(lambda state: replica.next.noise.append(zlib.crc32(np.asarray(state).tobytes())), [seed])
    return original(x, rate, seed, *args, **kwargs)


def _draw(operation: str, method: str | None, original: Any, *args: Any, **kwargs: Any) -> Any:
    """Within a step, a sample's random numbers come from its fingerprint, wherever in the batch it stands."""
    if _in_dropout or not graph.in_step() or _initialises():
        return original(*args, **kwargs)
    if method is None or not recorder.current().plan.controls.pinned_weights:
        replicas.add_to_fact("unmatched_draws", f"TensorFlow's {operation}")
        return original(*args, **kwargs)
    drawn = original(*args, **kwargs)
    replica, dtype = replicas.local()[local_replica()], drawn.dtype.as_numpy_dtype
    replicas.add_to_fact("controls", "noise seeded per sample")

    def draw(shape: Any) -> list[Any]:
        replica.draws += 1
        marks, call = replica.served.marks if replica.served else [], [replica.trained, replica.draws]
        if len(shape) and shape[0] == len(marks):
            rows = [getattr(np.random.RandomState([mark, *call]), method)(shape[1:]) for mark in marks]
            return [np.array(rows, dtype).reshape(shape)]
        if np.prod(shape) > 1:  # it may still depend on the batch, in a way that can't be told
            replicas.add_to_fact("unmatched_draws", f"TensorFlow's {operation}")
        return [np.array(getattr(np.random.RandomState(call), method)(shape), dtype)]

    return call_back(draw, [tf.shape(drawn)], [drawn])[0]


def _initialises() -> bool:
    places = (frame.f_code.co_filename for frame in frames.outwards(sys._getframe()))
    return any("initializers" in place or "init_ops" in place for place in places)


def _relu(original: Any, features: Any, name: Any = None) -> Any:
    """The same values, with a ramp for a slope: rounding then can't flip a unit's gradient."""
    features = tf.convert_to_tensor(features)
    if not features.dtype.is_floating:
        return original(features, name)
    fixed = tf.stop_gradient(features)
    return original(fixed, name) + (features - fixed) * tf.clip_by_value(fixed / 0.1 + 0.5, 0.0, 1.0)


def _max_pool(original: Any, *args: Any, **kwargs: Any) -> Any:
    """The same values, with the slope of an average."""
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    if given["padding"] == "EXPLICIT":
        return original(*args, **kwargs)
    settings = {name: given[name] for name in ("ksize", "strides", "padding", "data_format") if name in given}
    mean = module(f"{_OPS}.gen_nn_ops").avg_pool(given["input"], **settings)
    return tf.stop_gradient(original(*args, **kwargs)) + (mean - tf.stop_gradient(mean))
