"""Reported values on their way into the history of the run, when instep runs the script."""

from __future__ import annotations

import math
import sys
import threading
from typing import Any

from instep.library.values import is_numeric, is_torch

# Reading a value on a GPU makes the host wait for the device, so that many are read at once.
_BACKLOG = 1024

_waiting: list[tuple[Any, Any]] = []
_lock = threading.Lock()


def _session() -> Any:
    module = sys.modules.get("instep.probe.session")
    return module.active_session() if module else None


def is_kept() -> bool:
    return _session() is not None


def add(name: str, value: Any) -> None:
    """A history holds single numbers; other values are left out."""
    session = _session()
    if session is None or not is_numeric(value) or math.prod(getattr(value, "shape", ())) != 1:
        return
    from instep.records.trace import Logged

    recorder = session.recorder
    record = Logged(
        str(name), math.nan, recorder.steps, "report", None, recorder.epoch, recorder.evaluated, recorder.collectives
    )
    with _lock:
        _waiting.append((record, value))
        if _flush not in session.before_end:
            session.before_end.append(_flush)
    if len(_waiting) >= _BACKLOG or not any(is_torch(held) and not held.is_cpu for _, held in _waiting[:1]):
        _flush()


def _flush() -> None:
    with _lock:
        for record, value in _waiting:
            record.value = as_float(value)
            _session().recorder.write(record)
        _waiting.clear()


def as_float(value: Any) -> float:
    value = value if is_torch(value) or not hasattr(value, "numpy") else value.numpy()
    return float(value.item() if hasattr(value, "item") else value)
