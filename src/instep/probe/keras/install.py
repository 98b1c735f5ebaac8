"""Sets the probe up piece by piece, as the script imports TensorFlow and Keras. Until then it imports none of them."""

from __future__ import annotations

import functools
import sys
from typing import TYPE_CHECKING, Any

from instep.probe.hooks import when_imported, wrap
from instep.probe.keras.adapter.workers import Workers
from instep.probe.session import Session
from instep.records.versions import too_old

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
        if not hasattr(module, "distribute"):  # a stand-in that only reads event files
            return
        if refusal := too_old("tensorflow", module.__version__):
            _refuse(refusal, module.distribute.MirroredStrategy, module.distribute.MultiWorkerMirroredStrategy)
        else:
            parts().follow_tensorflow()

    def on_keras(package: Any) -> None:
        loaded = {name: getattr(sys.modules.get(name), "__version__", "") for name in ("tensorflow", package.__name__)}
        if refusal := next(filter(None, map(too_old, loaded, loaded.values())), ""):
            _refuse(refusal, package.optimizers.Optimizer)
        elif f"{package.__name__}.src" in sys.modules:
            parts().follow_keras(package)
            if session.plan.restart:
                restarts().follow(package)

    when_imported("tensorflow", on_tensorflow)
    when_imported("keras", on_keras)
    when_imported("tf_keras", on_keras)


def _refuse(message: str, *classes: type) -> None:
    """Only once the script sets out to train with it: libraries import TensorFlow into trainings that never use it."""
    for kind in classes:
        wrap(kind, "__init__", lambda *_, **__: sys.exit(message))
