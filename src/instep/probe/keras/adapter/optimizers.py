"""Sees each update that a Keras optimizer makes on TensorFlow, and assigns what the controls want after it."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import tensorflow as tf

from instep.probe.keras.adapter.replicas import Replicas
from instep.probe.keras.adapter.settings import accumulates, clips, describe
from instep.probe.keras.adapter.variables import Variables, copy_on
from instep.probe.keras.events import Clipping
from instep.probe.keras.patches import call_back, in_xla, local_replica, module, wrap
from instep.probe.session import Session


class Optimizers:
    def __init__(self, session: Session, replicas: Replicas, variables: Variables, package: Any) -> None:
        self._session, self._replicas, self._variables = session, replicas, variables
        # By replica: the variables of the update that is being traced, and their values before it.
        self._updating: dict[int, tuple[list[Any], dict[str, Any]]] = {}
        if package.__name__ == "keras":
            kind = module("keras.src.backend.tensorflow.optimizer").TFOptimizer
            wrap(kind, "apply", self._apply)
            wrap(kind, "_backend_apply_gradients", self._unreduced)
            wrap(kind, "_all_reduce_sum_gradients", self._after)
            for scaler in (kind, package.optimizers.LossScaleOptimizer):
                wrap(scaler, "scale_loss", self._scale_loss)
            wrap(package.optimizers.LossScaleOptimizer, "apply", self._apply_or_skip)
            return
        kind = module("tf_keras.src.optimizers.optimizer").Optimizer
        legacy = module("tf_keras.src.optimizers.legacy.optimizer_v2").OptimizerV2
        for owner in (kind, legacy):
            wrap(owner, "apply_gradients", self._apply_gradients)
        wrap(kind, "_clip_gradients", self._clip)
        wrap(kind, "_internal_apply_gradients", self._before)
        wrap(legacy, "_transform_gradients", self._transform)
        scalers = module("tf_keras.src.mixed_precision.loss_scale_optimizer")
        for scaler in (scalers.LossScaleOptimizer, scalers.LossScaleOptimizerV3):
            wrap(scaler, "get_scaled_loss", self._scale_loss)
            wrap(scaler, "apply_gradients", self._apply_or_skip)

    def _apply_or_skip(self, original: Any, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(scaler, *args, **kwargs)
        if self._session.plan.observed.own_gradients and not accumulates(scaler.inner_optimizer):
            call_back(self._replicas.local()[local_replica()].forget_skipped_update, [])
        return result

    def _scale_loss(self, original: Any, optimizer: Any, loss: Any) -> Any:
        scaled = original(optimizer, loss)
        self._replicas.unscaled[local_replica()] = scaled, loss
        return scaled

    def _apply(self, original: Any, optimizer: Any, grads: Any, trainable_variables: Any = None) -> Any:
        held = optimizer._trainable_variables if trainable_variables is None else list(trainable_variables)
        update = functools.partial(original, optimizer, grads, trainable_variables and held)
        return self._update(optimizer, "keras", list(zip(grads, held, strict=False)), update)

    def _apply_gradients(self, original: Any, optimizer: Any, grads_and_vars: Any, *args: Any, **kwargs: Any) -> Any:
        pairs = list(grads_and_vars)
        return self._update(
            optimizer, "tf_keras", pairs, functools.partial(original, optimizer, pairs, *args, **kwargs)
        )

    def _update(self, optimizer: Any, package: str, pairs: list[Any], update: Any) -> Any:
        if in_xla():
            self._session.facts.xla = True
            return update()
        self._replicas.trained_by(package)
        place = local_replica()
        replica, rate = self._replicas.local()[place], _rate(optimizer)
        if not self._replicas.show_tensors:
            result = update()
            every = getattr(optimizer, "gradient_accumulation_steps", None) or 1

            def end(value: Any, *_: Any) -> None:
                if replica.recorder.step.backwards >= every or every == 1:
                    replica.end_step(id(optimizer), float(value))

            # Reading a weight makes the call wait for the update, so that the step's time includes it.
            last = [tf.reshape(copy_on(variable, place), [-1])[:1] for _, variable in pairs[-1:]]
            call_back(end, [rate, *last])
            return result
        held = [variable for gradient, variable in pairs if gradient is not None]
        copies = {self._variables.name_of(variable): copy_on(variable, place) for variable in held}
        self._updating[place] = held, {name: tf.identity(copy) for name, copy in copies.items()}
        result = update()
        buffers = {name: copy_on(buffer, place) for name, buffer in self._variables.named_buffers().items()}
        both = {**copies, **buffers}
        described = describe(optimizer)

        def end_and_assign(value: Any, *arrays: Any) -> list[Any]:
            now = dict(zip(both, arrays, strict=True))
            replica.recorder.step.optimizer, replica.recorder.step.settings = described
            parts = ({name: now[name] for name in names} for names in (copies, buffers))
            return list({**now, **replica.after_update(id(optimizer), float(value), *parts)}.values())

        values = [tf.identity(copy) for copy in both.values()]
        for copy, value in zip(both.values(), call_back(end_and_assign, [rate, *values], values), strict=True):
            with tf.device(copy.device):
                copy.assign(value, read_value=False)
        return result

    def _is_showing(self) -> bool:
        return local_replica() in self._updating

    def _show_gradients(self, pairs: Any) -> None:
        place = local_replica()
        replica, before = self._replicas.local()[place], self._updating[place][1]
        named = {self._variables.name_of(variable): gradient for gradient, variable in pairs if gradient is not None}

        def record(*arrays: Any) -> None:
            gradients, weights = (
                {name: np.array(array) for name, array in zip(named, part, strict=False)}
                for part in (arrays, arrays[len(named) :])
            )
            replica.before_update(gradients, weights)

        call_back(record, [*map(tf.convert_to_tensor, named.values()), *(before[name] for name in named)])

    def _show_unclipped(self, optimizer: Any, pairs: Any, factor: int) -> None:
        if not (self._is_showing() and clips(optimizer)):
            return
        replica = self._replicas.local()[local_replica()]
        named = {self._variables.name_of(variable): gradient for gradient, variable in pairs if gradient is not None}

        def record(*arrays: Any) -> None:
            self._session.events.send(Clipping(replica, dict(zip(named, arrays, strict=True)), factor))

        call_back(record, list(map(tf.convert_to_tensor, named.values())))

    def _unreduced(self, original: Any, optimizer: Any, grads: Any, held: Any) -> Any:
        """Keras 3 clips here, while each replica still has its own share of the gradient."""
        if not optimizer.gradient_accumulation_steps:
            self._show_unclipped(optimizer, zip(grads, held, strict=True), self._replicas.world)
        return original(optimizer, grads, held)

    def _after(self, original: Any, optimizer: Any, pairs: Any) -> Any:
        result = original(optimizer, pairs)
        if self._is_showing():
            self._show_gradients(result)
        return result

    def _clip(self, original: Any, optimizer: Any, grads: Any) -> Any:
        if self._is_showing():
            self._show_unclipped(optimizer, zip(grads, self._updating[local_replica()][0], strict=True), 1)
        return original(optimizer, grads)

    def _before(self, original: Any, optimizer: Any, pairs: Any) -> Any:
        if self._is_showing():
            self._show_gradients(pairs)
        return original(optimizer, pairs)

    def _transform(self, original: Any, optimizer: Any, pairs: Any) -> Any:
        self._show_unclipped(optimizer, pairs, 1)
        return self._after(original, optimizer, pairs)


def _rate(optimizer: Any) -> Any:
    rate = getattr(optimizer, "_learning_rate", None)
    if rate is None:  # a legacy optimizer, which makes its variables on first use
        with tf.init_scope():
            optimizer._create_hypers()
            _ = optimizer.iterations
        rate = optimizer._decayed_lr(tf.float32)
    elif isinstance(rate, tf.Variable) or hasattr(rate, "path"):
        rate = tf.identity(copy_on(rate, local_replica()))
    elif hasattr(optimizer, "_get_current_learning_rate"):  # Keras 3, with a schedule
        rate = optimizer.learning_rate
    elif callable(rate):
        rate = rate(optimizer.iterations)
    return tf.cast(rate, tf.float64)
