"""TF32 keeps ten bits of a float32 in a GPU's products, which is too few to compare by."""

from __future__ import annotations

from typing import Any

import torch


def turn_off() -> None:
    """By both sets of flags: the older ones leave convolutions to the newer, and torch raises where they disagree."""
    backends = torch.backends
    if hasattr(backends, "fp32_precision"):
        backends.fp32_precision = backends.cudnn.fp32_precision = "ieee"
    backends.cuda.matmul.allow_tf32 = backends.cudnn.allow_tf32 = False


def is_on(*, convolutions: bool) -> bool:
    return any(getattr(flags, _flag()) in ("tf32", True) for flags in _owners()[: None if convolutions else 1])


def _flag() -> str:
    """Where the newer flags have been set, reading the older ones raises."""
    return "fp32_precision" if hasattr(torch.backends, "fp32_precision") else "allow_tf32"


def _owners() -> list[Any]:
    cudnn = torch.backends.cudnn
    return [torch.backends.cuda.matmul, *([cudnn.conv, cudnn.rnn] if _flag() == "fp32_precision" else [cudnn])]
