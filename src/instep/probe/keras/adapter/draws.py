"""Sees TensorFlow's random operations within a step, and its dropout."""

from __future__ import annotations

import functools
import sys
import zlib
from typing import Any

import numpy as np
import tensorflow as tf

from instep.probe import frames
from instep.probe.keras.adapter.replicas import Replicas
from instep.probe.keras.events import Draw
from instep.probe.keras.patches import call_back, local_replica, module, wrap
from instep.probe.session import Session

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


class Draws:
    def __init__(self, session: Session, replicas: Replicas) -> None:
        self._session, self._replicas = session, replicas
        self._in_dropout = False
        wrap(module(f"{_OPS}.nn_ops"), "_dropout", self._dropout)
        for name, operations in _DRAWS.items():
            for operation, method in operations.items():
                wrap(module(f"{_OPS}.{name}"), operation, functools.partial(self._draw, operation, method))
        if session.plan.observed.samples:
            for namespace in (tf.nn, tf.compat.v2.nn):
                wrap(namespace.experimental, "stateless_dropout", self._seeded_dropout)

    def _dropout(self, original: Any, x: Any, rate: Any, *args: Any, **kwargs: Any) -> Any:
        if not (isinstance(rate, (int, float)) and rate == 0):
            self._session.facts.dropout = True
        self._in_dropout = True
        try:
            return original(x, rate, *args, **kwargs)
        finally:
            self._in_dropout = False

    def _seeded_dropout(self, original: Any, x: Any, rate: Any, seed: Any, *args: Any, **kwargs: Any) -> Any:
        if self._replicas.in_step:
            recorder = self._replicas.local()[local_replica()].recorder
            call_back(lambda state: recorder.step.noise.append(zlib.crc32(np.asarray(state).tobytes())), [seed])
        return original(x, rate, seed, *args, **kwargs)

    def _draw(self, operation: str, method: str | None, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        value = original(*args, **kwargs)
        is_known = self._in_dropout and not self._session.plan.controls.seeded_samples  # as `facts.dropout`
        if is_known or not self._replicas.in_step or _initialises():
            return value
        return self._session.events.send(Draw(f"TensorFlow's {operation}", method, value)).value


def _initialises() -> bool:
    places = (frame.f_code.co_filename for frame in frames.outwards(sys._getframe()))
    return any("initializers" in place or "init_ops" in place for place in places)
