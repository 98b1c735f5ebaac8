"""instep validates distributed training.

This module is imported inside every training, under any interpreter, so its public names load on first use.
"""

from __future__ import annotations

import importlib
from typing import Any

__version__ = "0.2.0"

_HOMES: dict[str, str] = {
    "InputError": "instep.errors",
    "read_history": "instep.histories.read",
    "Evaluator": "instep.library.evaluator",
    "Reporter": "instep.library.reporter",
    "get_current_reporter": "instep.library.reporter",
    "report": "instep.library.reporter",
    "report_scope": "instep.library.reporter",
    "assert_histories_close": "instep.testing.histories",
    "assert_in_step": "instep.testing.steps",
    "assert_on_all_ranks": "instep.testing.collective",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'instep' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
