"""The count over which a call of torch takes a mean."""

from __future__ import annotations

from typing import Any

import torch

_DIVISIONS = {"div", "div_", "divide", "true_divide", "__truediv__", "__itruediv__", "__div__", "__idiv__"}
_OVER_LABELS = {"cross_entropy", "nll_loss"}


def count_in(function: str, args: Any, kwargs: dict[str, Any]) -> int | None:
    """For a call whose result is one number. torch.nn.functional passes its settings on by name."""
    if function == "mean" and args:
        return int(args[0].numel())
    if len(args) < 2:
        return None
    if function in _DIVISIONS and not getattr(args[1], "requires_grad", False):
        divisor = float(args[1])
        return round(divisor) if 1 <= divisor < 2**31 and abs(divisor - round(divisor)) < 1e-3 else None
    if kwargs.get("reduction") not in ("mean", "batchmean"):
        return None
    if function in _OVER_LABELS and args[1].dtype == torch.int64:
        return int((args[1] != kwargs.get("ignore_index", -100)).sum())
    if function == "ctc_loss":
        return int(args[0].shape[1])  # of samples
    return int(args[0].numel()) if kwargs["reduction"] == "mean" else len(args[0])
