"""Lets torch.compile and TorchScript live with the probe's patches."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import torch

from instep.probe.hooks import unpatched, when_imported, wrap_once_imported
from instep.probe.session import Session
from instep.records.facts import Applied


def install() -> None:
    from torch.utils import _device

    _device._device_constructors()  # cached from now on: `with torch.device(...)` must know the originals
    # TorchScript knows these two kinds of function by identity. It finds others through `__prepare_scriptable__`.
    for lookup in ("torch.jit._builtins:_find_builtin", "torch._jit_internal:_try_get_dispatched_fn"):
        wrap_once_imported(lookup, lambda original, function: original(unpatched(function)), optional=True)


def load() -> None:
    """As every optimizer does, which takes half as long as torch's own import."""
    importlib.import_module("torch._dynamo")


def turn_off() -> None:
    when_imported("torch._dynamo", lambda dynamo: setattr(dynamo.config, "disable", True))


def is_real(tensor: Any) -> bool:
    """False while a compiler traces, when tensors have no values."""
    if torch.compiler.is_compiling():
        return False
    return type(tensor) is torch.Tensor and not tensor.is_meta and not torch._C._functorch.maybe_current_level()


def untraced(method: Callable[..., Any]) -> Any:
    """Otherwise the probe would be traced where the script compiles its whole step."""
    return torch._disable_dynamo(lambda *args, **kwargs: method(*args, **kwargs))


def applied(session: Session, control: Applied) -> None:
    """`Session.applied`, for a patch that torch.compile may trace."""
    if not torch.compiler.is_compiling():
        session.applied(control)
