"""Tools for handing real paths to compiled code, which opens files without Python's help."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

from instep.probe.hooks import when_imported, wrap

Convert = Callable[[str], str]


def converted(value: Any, convert: Convert) -> Any:
    """A local path, or a list of them, converted. File objects, URLs and the like stay as they are."""
    if type(value) in (list, tuple):
        return type(value)(converted(item, convert) for item in value)
    if not isinstance(value, (str, bytes, os.PathLike)):
        return value
    path = os.fsdecode(value)
    if not path or ("://" in path and not path.startswith("file://")):
        return value
    real = convert(path.removeprefix("file://"))
    return os.fsencode(real) if isinstance(value, bytes) else real


def argument(args: tuple[Any, ...], kwargs: dict[str, Any], position: int, name: str, default: Any = None) -> Any:
    return args[position] if len(args) > position else kwargs.get(name, default)


def class_like(original: type, around: Callable[..., Any]) -> type:
    """For a compiled class that can't be changed: calling this one calls `around(original, ...)`."""

    class Kind(type):
        def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, original)

        def __getattr__(cls, name: str) -> Any:
            return getattr(original, name)

    return Kind(original.__name__, (), {"__module__": original.__module__})


def patch(target: str, around: Callable[..., Any]) -> None:
    """Wraps "module:function" or "module:Class.method" once the script has imported the module."""
    module, _, path = target.partition(":")
    *owners, name = path.split(".")

    def apply(found: Any) -> None:
        if (owner := functools.reduce(lambda held, part: getattr(held, part, None), owners, found)) is not None:
            if isinstance(original := getattr(owner, name, None), type):
                setattr(owner, name, class_like(original, around))
            else:
                wrap(owner, name, around, optional=True)

    when_imported(module, apply)


def replacing(position: int, name: str, change: Callable[..., Any]) -> Callable[..., Any]:
    """For `patch`: passes `change(value, args, kwargs)` in place of one argument."""

    def around(call: Any, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) > position:
            args = (*args[:position], change(args[position], args, kwargs), *args[position + 1 :])
        elif name in kwargs:
            kwargs[name] = change(kwargs[name], args, kwargs)
        return call(*args, **kwargs)

    return around


def redirect(target: str, position: int, name: str, convert: Convert) -> None:
    def change(value: Any, _: Any, kwargs: dict[str, Any]) -> Any:
        # Beside a remote file system of pyarrow's or fsspec's, a path is `bucket/key`.
        is_local = type(kwargs.get("filesystem")).__name__ in ("NoneType", "LocalFileSystem")
        return converted(value, convert) if is_local else value

    patch(target, replacing(position, name, change))
