"""Patches on torch's functions that torch.compile and TorchScript can live with."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from instep.probe.hooks import wrap

_patched: list[tuple[Any, str, Any, Any]] = []


def patch(owner: Any, name: str, replacement: Callable[[Any], Callable[..., Any]]) -> None:
    """Replaces a function by `replacement(original)`, except while TorchScript reads the script's source."""
    if (original := getattr(owner, name, None)) is not None:
        wrapper = functools.wraps(original)(replacement(original))
        setattr(owner, name, wrapper)
        _patched.append((owner, name, original, wrapper))


def is_real(tensor: Any) -> bool:
    """False while a compiler traces, when tensors have no values."""
    if torch.compiler.is_compiling():
        return False
    return type(tensor) is torch.Tensor and not tensor.is_meta and not torch._C._functorch.maybe_current_level()


def install() -> None:
    from torch.utils import _device

    _device._device_constructors()  # cached from now on: `with torch.device(...)` must know the originals
    wrap(torch.jit._script, "_script_impl", _unpatched)


def _unpatched(original: Any, *args: Any, **kwargs: Any) -> Any:
    current = [(owner, name, getattr(owner, name)) for owner, name, _, _ in _patched]
    for owner, name, function, _ in reversed(_patched):
        setattr(owner, name, function)
    try:
        return original(*args, **kwargs)
    finally:
        for owner, name, function in current:
            setattr(owner, name, function)
