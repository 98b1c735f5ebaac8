"""Patching a module as soon as the script has imported it, and never importing it ourselves.

Another version of a library may lack a target. Unless the patch is `optional`, the trace then says so, and no check
that rests on the probe's eyes gives a verdict.
"""

from __future__ import annotations

import functools
import gc
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import FunctionType, ModuleType
from typing import Any

from instep.probe import frames
from instep.probe.session import active_session


class _Finder:
    def __init__(self) -> None:
        self.waiting: dict[str, list[Callable[[Any], object]]] = {}
        self.imported: set[str] = set()
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self.waiting or name in self._finding:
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
    _finder.imported.add(name)
    for callback in _finder.waiting.pop(name, []):
        callback(sys.modules[name])


_finder = _Finder()


def when_imported(name: str, callback: Callable[[Any], object]) -> None:
    """Calls back with the module right after its body has run, or now if it has already."""
    spec: Any = getattr(sys.modules.get(name), "__spec__", None)
    if getattr(spec, "_initializing", False) and name not in _finder.imported:
        spec.__class__ = _SpecOfAModuleUnderWay
    elif sys.modules.get(name) is not None:
        callback(sys.modules[name])
        return
    _finder.waiting.setdefault(name, []).append(callback)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


def expect(owner: Any, name: str, *, optional: bool = False) -> Any:
    """The attribute that is to be patched, or None."""
    found = getattr(owner, name, None)
    if found is None and not optional:
        kind = owner if isinstance(owner, type) else type(owner)
        place = owner.__name__ if isinstance(owner, ModuleType) else f"{kind.__module__}.{kind.__qualname__}"
        _lacks(f"{place}.{name}")
    return found


def expect_module(package: str, path: str) -> None:
    """A module that has been renamed is never imported, so its patches would be missed unnoticed. This only looks."""

    def look(found: ModuleType) -> None:
        if frames.is_users(getattr(found, "__file__", None) or ""):  # a namesake in the user's project
            return
        folders = getattr(found, "__path__", [])
        for part in path.split("."):
            if (spec := PathFinder.find_spec(part, list(folders))) is None:
                return _lacks(f"{package}.{path}")
            folders = spec.submodule_search_locations or []

    when_imported(package, look)


def _lacks(target: str) -> None:
    if session := active_session():
        session.lacks(target)


def substitute(owner: Any, name: str, make: Callable[[Any], Callable[..., Any]], *, optional: bool = False) -> None:
    """Replaces a function or method by the function `make(original)`."""
    if (original := expect(owner, name, optional=optional)) is None:
        return
    replacement: Any = functools.wraps(original)(make(original))
    replacement.instep_original = innermost = unpatched(original)
    replacement.__prepare_scriptable__ = lambda: innermost  # TorchScript compiles what this returns
    setattr(owner, name, replacement)


def unpatched(value: Any) -> Any:
    """What a replacement stands for. Anything else comes back as it is."""
    return vars(value).get("instep_original", value) if type(value) is FunctionType else value


def wrap(owner: Any, name: str, around: Callable[..., Any], *, optional: bool = False) -> None:
    """Replaces a function or method by `around(original, *args, **kwargs)`."""

    def make(original: Any) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs)

        return wrapper

    substitute(owner, name, make, optional=optional)


def wrap_once_imported(target: str, around: Callable[..., Any], *, optional: bool = False) -> None:
    """Wraps "module:function" or "module:Class.method"."""
    module, _, path = target.partition(":")
    *classes, name = path.split(".")

    def apply(owner: Any) -> None:
        for part in classes:
            if (owner := expect(owner, part, optional=optional)) is None:
                return
        wrap(owner, name, around, optional=optional)

    when_imported(module, apply)
