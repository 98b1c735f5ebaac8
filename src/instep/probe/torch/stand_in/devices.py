"""Who is told of GPUs, and what takes their place."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from instep.probe import frames, hooks
from instep.probe.session import current_session
from instep.records.facts import Applied

CPU = torch.device("cpu")
Device = torch.device
_FRAMEWORKS = ("torch", "accelerate", "lightning", "lightning_fabric", "pytorch_lightning", "transformers", "instep")


def note(control: Applied = Applied.CPU_FOR_CUDA) -> None:
    if not torch.compiler.is_compiling():
        current_session().applied(control)


# A stand-in that is missing hides nothing: the script then fails for want of a GPU.
def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    hooks.wrap(owner, name, around, optional=True)


def substitute(owner: Any, name: str, make: Callable[[Any], Callable[..., Any]]) -> None:
    hooks.substitute(owner, name, make, optional=True)


def is_the_scripts(frame: FrameType) -> bool:
    """The user's files, and an installed package that is run with `-m`."""
    if frames.is_users(frame.f_code.co_filename) or frame.f_code.co_filename == "<string>":
        return True
    package = frame.f_globals.get("__package__") or ""
    main = getattr(sys.modules["__main__"], "__package__", None) or ""
    return package.partition(".")[0] == main.partition(".")[0] not in ("", *_FRAMEWORKS)


def on_cpu(device: Any) -> Any:
    """The CPU in place of a GPU. Anything else, such as a dtype, comes back as it is."""
    kind = type(device)
    if kind is int or (kind is str and device.startswith("cuda")) or (kind is Device and device.type == "cuda"):
        note()
        return "cpu" if kind is str else CPU
    return device
