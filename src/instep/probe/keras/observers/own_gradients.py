"""Records each tensor's gradient as a replica computed it in the step's backward passes, before any reduction."""

from __future__ import annotations

from typing import Any

import numpy as np

from instep.probe.keras.adapter.replicas import Replica
from instep.probe.keras.events import Backward
from instep.probe.keras.sketches import sketches
from instep.probe.session import Session


def install(session: Session) -> None:
    sums: dict[Replica, dict[str, Any]] = {}

    def backward(event: Backward) -> None:
        step = event.replica.recorder.step
        own = sums[event.replica] = sums[event.replica] if step.own else {}
        with np.errstate(all="ignore"):  # a scaled loss may overflow
            for name, gradient in event.gradients.items():
                own[name] = own.get(name, 0) + np.asarray(gradient, np.float32)
        step.own = sketches(own, event.factor)

    session.events.on(Backward, backward)
