"""Has a model predict a batch, so that the result depends on nothing but the model."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from instep.probe.checkpoints import Prediction
from instep.probe.keras import sketches
from instep.probe.keras.events import Draw
from instep.probe.keras.patches import module
from instep.probe.keras.restarts import values
from instep.probe.keras.restarts.calls import Call, Calls
from instep.probe.session import Session

_REPEATABLE = 1e-5


class Predictor:
    def __init__(self, session: Session, calls: Calls) -> None:
        self._calls = calls
        self._random: np.random.RandomState | None = None  # while a model predicts
        session.events.on(Draw, self._draw)

    def predict(self, number: int, call: Call, step: int = 0) -> Prediction:
        prediction = Prediction(number, call.model.name, step)
        try:
            # By shape, as a model that was loaded may list its weights in another order.
            weights = _sketch((str(tuple(each.shape)), each.numpy()) for each in call.model.trainable_weights)
            outputs, again = self._outputs(call), self._outputs(call)
        except Exception as error:
            return replace(prediction, error=described(error))
        if math.dist(outputs, again) > _REPEATABLE * math.hypot(*outputs):
            return replace(prediction, weights=weights, error="its predictions change from one call to the next")
        return replace(prediction, weights=weights, outputs=outputs)

    def _outputs(self, call: Call) -> list[float]:
        kwargs = {**call.kwargs, "training": False} if "training" in call.kwargs else call.kwargs
        no_gradients = module("torch").no_grad() if values.on_torch(call.package) else contextlib.nullcontext()
        self._random = np.random.RandomState(0)
        try:
            with self._calls.inside(), no_gradients:
                output = call.model(*call.args, **kwargs)
        finally:
            self._random = None
        arrays = map(values.as_array, filter(values.is_tensor, values.leaves(call.package, output)))
        numbers = [array.astype(np.float32) for array in arrays if array.dtype != object]
        # Masked logits are infinite, or nearly so, and would drown the rest.
        return _sketch((str(place), np.where(abs(each) >= 1e9, 0, each)) for place, each in enumerate(numbers))

    def _draw(self, event: Draw) -> None:
        tf = module("tensorflow")
        if self._random is not None and event.numpy_method and tf.executing_eagerly():
            drawn = getattr(self._random, event.numpy_method)(tuple(event.value.shape))
            event.value = tf.cast(drawn, event.value.dtype)


def described(error: Exception) -> str:
    """Keras's messages run over many lines."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def _sketch(arrays: Iterable[tuple[str, Any]]) -> list[float]:
    return [sum(column) for column in zip(*(sketches.unpacked(*each) for each in arrays), strict=True)]
