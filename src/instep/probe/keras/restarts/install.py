"""Gives a Keras training its part in the checks of checkpoints."""

from __future__ import annotations

import functools
from typing import Any

from instep.probe.keras.adapter.replicas import Replicas
from instep.probe.keras.controls import layers, operations
from instep.probe.keras.restarts.calls import Calls
from instep.probe.keras.restarts.predictions import Reloading, Saving
from instep.probe.keras.restarts.progress import Progress
from instep.probe.session import Session


class Restarts:
    """One for both Keras packages, as a script may load both."""

    def __init__(self, session: Session, replicas: Replicas) -> None:
        self._calls = Calls(replicas)
        self._part: Progress | Saving | Reloading
        if session.plan.restart == "saving":
            self._part = Saving(session, self._calls)
        elif session.plan.restart == "reloading":
            self._part = Reloading(session, replicas, self._calls)
        else:
            self._part = Progress(session, replicas)
        # No format keeps the state of dropout's generators, and its masks would hide what else differs.
        self._turn_dropout_off = {
            "tensorflow": functools.partial(operations.turn_dropout_off, session),
            "torch": functools.partial(layers.turn_dropout_off_on_torch, session),
        }

    def follow(self, package: Any) -> None:
        backend = package.backend.backend()
        if backend not in ("tensorflow", "torch"):
            return
        if turn_off := self._turn_dropout_off.pop(backend, None):
            turn_off()
        self._calls.intercept(package, self._part.forward)
        self._part.follow(package)
