"""Patching a module as soon as the script has imported it, and never importing it ourselves."""

from __future__ import annotations

import functools
import gc
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_waiting: dict[str, list[Callable[[Any], None]]] = {}
_imported: set[str] = set()


class _Finder:
    def __init__(self) -> None:
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _waiting or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.discard(name)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__spec__.loader = module.__loader__ = self._loader
        # Collecting garbage takes half of the time of torch's import, and finds next to none.
        collecting = gc.isenabled()
        gc.disable()
        try:
            self._loader.exec_module(module)
        finally:
            if collecting:
                gc.freeze()
                gc.enable()
        _call_back(module.__spec__.name)


class _SpecOfAModuleUnderWay(ModuleSpec):
    """For a module that is already running its body, as one that imports torch is: importlib says here when it ends."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "_initializing" and not value and self.name in sys.modules:
            _call_back(self.name)


def _call_back(name: str) -> None:
    _imported.add(name)
    for callback in _waiting.pop(name, []):
        callback(sys.modules[name])


_finder = _Finder()


def when_imported(name: str, callback: Callable[[Any], None]) -> None:
    """Calls back with the module right after its body has run, or now if it has already."""
    spec: Any = getattr(sys.modules.get(name), "__spec__", None)
    if getattr(spec, "_initializing", False) and name not in _imported:
        spec.__class__ = _SpecOfAModuleUnderWay
    elif sys.modules.get(name) is not None:
        callback(sys.modules[name])
        return
    _waiting.setdefault(name, []).append(callback)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Replaces a function or method by `around(original, *args, **kwargs)`. Another version may lack it: no matter."""
    original = getattr(owner, name, None)
    if original is None:
        return

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, wrapper)
