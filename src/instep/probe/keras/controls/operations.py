"""Controls on TensorFlow's operations: dropout, XLA, TF32 and kinks."""

from __future__ import annotations

import inspect
from typing import Any

from instep.probe.keras.patches import module, wrap
from instep.probe.session import Session
from instep.records.facts import Applied

_OPS = "tensorflow.python.ops"


def turn_dropout_off(session: Session) -> None:
    def dropout(original: Any, x: Any, rate: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(rate, (int, float)) and rate == 0:
            return original(x, rate, *args, **kwargs)
        session.applied(Applied.NO_DROPOUT)
        return module("tensorflow").convert_to_tensor(x)

    wrap(module(f"{_OPS}.nn_ops"), "_dropout", dropout)


def turn_xla_off() -> None:
    """A compiled step can't call back into Python."""

    def make(original: Any, function: Any, *args: Any, **kwargs: Any) -> None:
        original(function, *args, **{**kwargs, "jit_compile": kwargs.get("jit_compile") and None})

    wrap(module("tensorflow.python.eager.polymorphic_function.polymorphic_function").Function, "__init__", make)


def turn_tf32_off() -> None:
    module("tensorflow").config.experimental.enable_tensor_float_32_execution(False)


def smooth_kinks() -> None:
    tf = module("tensorflow")
    for namespace in (tf.nn, tf.compat.v2.nn):
        wrap(namespace, "relu", _relu)
    wrap(module(f"{_OPS}.gen_nn_ops"), "max_pool", _max_pool)


def _relu(original: Any, features: Any, name: Any = None) -> Any:
    """The same values, with a ramp for a slope: rounding then can't flip a unit's gradient."""
    tf = module("tensorflow")
    features = tf.convert_to_tensor(features)
    if not features.dtype.is_floating:
        return original(features, name)
    fixed = tf.stop_gradient(features)
    return original(fixed, name) + (features - fixed) * tf.clip_by_value(fixed / 0.1 + 0.5, 0.0, 1.0)


def _max_pool(original: Any, *args: Any, **kwargs: Any) -> Any:
    """The same values, with the slope of an average."""
    tf = module("tensorflow")
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    if given["padding"] == "EXPLICIT":
        return original(*args, **kwargs)
    settings = {name: given[name] for name in ("ksize", "strides", "padding", "data_format") if name in given}
    mean = module(f"{_OPS}.gen_nn_ops").avg_pool(given["input"], **settings)
    return tf.stop_gradient(original(*args, **kwargs)) + (mean - tf.stop_gradient(mean))
