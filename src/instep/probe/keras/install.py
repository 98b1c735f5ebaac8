"""Sets the probe up piece by piece, as the script imports TensorFlow and Keras. Until then it imports none of them."""

from __future__ import annotations

import functools
import sys
from typing import TYPE_CHECKING, Any

from instep.probe.hooks import when_imported
from instep.probe.keras.adapter.workers import Workers
from instep.probe.session import Session

if TYPE_CHECKING:
    from instep.probe.keras.parts import Parts
    from instep.probe.keras.restarts.install import Restarts


def install(session: Session) -> None:
    workers = Workers(session)

    @functools.cache
    def parts() -> Parts:
        from instep.probe.keras.parts import Parts

        return Parts(session, workers)

    @functools.cache
    def restarts() -> Restarts:
        from instep.probe.keras.restarts.install import Restarts

        return Restarts(session, parts().replicas)

    def on_tensorflow(module: Any) -> None:
        if hasattr(module, "distribute"):  # not a stand-in that only reads event files
            parts().follow_tensorflow()

    def on_keras(package: Any) -> None:
        if f"{package.__name__}.src" in sys.modules:
            parts().follow_keras(package)
            if session.plan.restart:
                restarts().follow(package)

    when_imported("tensorflow", on_tensorflow)
    when_imported("keras", on_keras)
    when_imported("tf_keras", on_keras)
