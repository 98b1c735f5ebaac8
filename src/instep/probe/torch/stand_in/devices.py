"""Who is told of GPUs, and what takes their place."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

import torch

from instep.probe import frames, recorder

CPU = torch.device("cpu")
Device = torch.device
_FRAMEWORKS = ("torch", "accelerate", "lightning", "lightning_fabric", "pytorch_lightning", "transformers", "instep")
_noted: set[str] = set()


def note(control: str = "the CPU stands in for CUDA") -> None:
    if not torch.compiler.is_compiling() and control not in _noted:
        _noted.add(control)
        recorder.current().add_to_fact("controls", control)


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
