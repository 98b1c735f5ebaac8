"""Sets the probe up piece by piece, as the script imports TensorFlow and Keras."""

from __future__ import annotations

import importlib
import sys
from typing import Any

from instep.probe.hooks import when_imported
from instep.probe.keras import workers
from instep.records.plan import Plan


def install(plan: Plan) -> None:
    workers.install(plan)
    when_imported("tensorflow", _on_tensorflow)
    when_imported("keras", _on_keras)
    when_imported("tf_keras", _on_keras)


def _part(name: str) -> Any:
    return importlib.import_module(f"instep.probe.keras.{name}")


def _on_tensorflow(module: Any) -> None:
    if hasattr(module, "distribute"):  # not a stand-in that only reads event files
        for name in ("strategies", "batches", "graph", "graph_controls"):
            _part(name).install()


def _on_keras(package: Any) -> None:
    if f"{package.__name__}.src" not in sys.modules:
        return
    _part("fit").install(package)
    _part("layers").install(package)
    backend = package.backend.backend()
    if backend == "tensorflow":
        _part("optimizers").install(package)
    elif backend == "torch":
        _part("on_torch").install(package)
