"""Records each update that a Keras optimizer makes on TensorFlow, and pins the weights after it."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import tensorflow as tf

from instep.probe import recorder
from instep.probe.keras import graph, replicas, tensors, variables
from instep.probe.keras.patches import call_back, in_xla, local_replica, module, wrap
from instep.probe.keras.settings import clips, describe

# By replica: the variables of the update that is being traced, and their values before it.
_updating: dict[int, tuple[list[Any], dict[str, Any]]] = {}


def install(package: Any) -> None:
    if package.__name__ == "keras":
        kind = module("keras.src.backend.tensorflow.optimizer").TFOptimizer
        wrap(kind, "apply", _apply)
        wrap(kind, "_backend_apply_gradients", _unreduced)
        wrap(kind, "_all_reduce_sum_gradients", _after)
        for scaler in (kind, package.optimizers.LossScaleOptimizer):
            wrap(scaler, "scale_loss", graph.scale_loss)
        return
    kind = module("tf_keras.src.optimizers.optimizer").Optimizer
    legacy = module("tf_keras.src.optimizers.legacy.optimizer_v2").OptimizerV2
    for owner in (kind, legacy):
        wrap(owner, "apply_gradients", _apply_gradients)
    wrap(kind, "_clip_gradients", _clip)
    wrap(kind, "_internal_apply_gradients", _before)
    wrap(legacy, "_transform_gradients", _transform)
    scalers = module("tf_keras.src.mixed_precision.loss_scale_optimizer")
    for scaler in (scalers.LossScaleOptimizer, scalers.LossScaleOptimizerV3):
        wrap(scaler, "get_scaled_loss", graph.scale_loss)


def _apply(original: Any, optimizer: Any, grads: Any, trainable_variables: Any = None) -> Any:
    held = optimizer._trainable_variables if trainable_variables is None else list(trainable_variables)
    update = functools.partial(original, optimizer, grads, trainable_variables and held)
    return _update(optimizer, "keras", list(zip(grads, held, strict=False)), update)


def _apply_gradients(original: Any, optimizer: Any, grads_and_vars: Any, *args: Any, **kwargs: Any) -> Any:
    pairs = list(grads_and_vars)
    return _update(optimizer, "tf_keras", pairs, functools.partial(original, optimizer, pairs, *args, **kwargs))


def _update(optimizer: Any, package: str, pairs: list[Any], update: Any) -> Any:
    if in_xla():
        replicas.fact("xla")
        return update()
    replicas.trained_by(package)
    place = local_replica()
    replica, rate = replicas.local()[place], _rate(optimizer)
    if not replica.plan.controls.pinned_weights:
        result = update()
        every = getattr(optimizer, "gradient_accumulation_steps", None) or 1

        def end(value: Any, *_: Any) -> None:
            if replica.next.backwards >= every or every == 1:
                replica.end_step(id(optimizer), float(value))

        # Reading a weight makes the call wait for the update, so that the step's time includes it.
        last = [tf.reshape(graph.copy_on(variable, place), [-1])[:1] for _, variable in pairs[-1:]]
        call_back(end, [rate, *last])
        return result
    held = [variable for gradient, variable in pairs if gradient is not None]
    copies = {variables.name_of(variable): graph.copy_on(variable, place) for variable in held}
    _updating[place] = held, {name: tf.identity(copy) for name, copy in copies.items()}
    result = update()
    buffers = {name: graph.copy_on(buffer, place) for name, buffer in variables.named_buffers().items()}
    both = {**copies, **buffers}
    described = describe(optimizer)

    def pin(value: Any, *arrays: Any) -> list[Any]:
        now = dict(zip(both, arrays, strict=True))
        replica.next.optimizer, replica.next.settings = described
        parts = ({name: now[name] for name in names} for names in (copies, buffers))
        return list({**now, **replica.after_update(id(optimizer), float(value), *parts)}.values())

    values = [tf.identity(copy) for copy in both.values()]
    for copy, pinned in zip(both.values(), call_back(pin, [rate, *values], values), strict=True):
        with tf.device(copy.device):
            copy.assign(pinned, read_value=False)
    return result


def _rate(optimizer: Any) -> Any:
    rate = getattr(optimizer, "_learning_rate", None)
    if rate is None:  # a legacy optimizer, which makes its variables on first use
        with tf.init_scope():
            optimizer._create_hypers()
            _ = optimizer.iterations
        rate = optimizer._decayed_lr(tf.float32)
    elif isinstance(rate, tf.Variable) or hasattr(rate, "path"):
        rate = tf.identity(graph.copy_on(rate, local_replica()))
    elif hasattr(optimizer, "_get_current_learning_rate"):  # Keras 3, with a schedule
        rate = optimizer.learning_rate
    elif callable(rate):
        rate = rate(optimizer.iterations)
    return tf.cast(rate, tf.float64)


def _recording() -> bool:
    return recorder.current().plan.controls.pinned_weights and local_replica() in _updating


def _record_gradients(pairs: Any) -> None:
    place = local_replica()
    replica, before = replicas.local()[place], _updating[place][1]
    named = {variables.name_of(variable): gradient for gradient, variable in pairs if gradient is not None}

    def record(*arrays: Any) -> None:
        gradients, weights = (
            {name: np.array(array) for name, array in zip(named, part, strict=False)}
            for part in (arrays, arrays[len(named) :])
        )
        replica.before_update(gradients, weights)
        if replica.next.before_clipping == replica.next.gradient:
            replica.next.before_clipping = {}

    call_back(record, [*map(tf.convert_to_tensor, named.values()), *(before[name] for name in named)])


def _record_unclipped(optimizer: Any, pairs: Any, factor: int) -> None:
    if not (_recording() and clips(optimizer)):
        return
    replicas.fact("clips")
    replica = replicas.local()[local_replica()]
    named = {variables.name_of(variable): gradient for gradient, variable in pairs if gradient is not None}

    def record(*arrays: Any) -> None:
        replica.next.before_clipping = tensors.sketches(dict(zip(named, arrays, strict=True)), factor)

    call_back(record, list(map(tf.convert_to_tensor, named.values())))


def _unreduced(original: Any, optimizer: Any, grads: Any, held: Any) -> Any:
    """Keras 3 clips here, while each replica still has its own share of the gradient."""
    if not optimizer.gradient_accumulation_steps:
        _record_unclipped(optimizer, zip(grads, held, strict=True), replicas.world())
    return original(optimizer, grads, held)


def _after(original: Any, optimizer: Any, pairs: Any) -> Any:
    result = original(optimizer, pairs)
    if _recording():
        _record_gradients(result)
    return result


def _clip(original: Any, optimizer: Any, grads: Any) -> Any:
    if _recording():
        _record_unclipped(optimizer, zip(grads, _updating[local_replica()][0], strict=True), 1)
    return original(optimizer, grads)


def _before(original: Any, optimizer: Any, pairs: Any) -> Any:
    if _recording():
        _record_gradients(pairs)
    return original(optimizer, pairs)


def _transform(original: Any, optimizer: Any, pairs: Any) -> Any:
    _record_unclipped(optimizer, pairs, 1)
    return _after(original, optimizer, pairs)
