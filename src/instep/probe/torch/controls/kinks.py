"""Smooths the backward pass: rounding can push a unit across a kink, which changes its gradient by a jump."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional

from instep.probe.hooks import substitute

_RAMP = 0.1  # the width over which ReLU's slope rises from 0 to 1


def install() -> None:
    """Forward values stay as they are."""

    def ramp(x: Any, at: float = 0.0) -> Any:
        return ((x.detach() - at) / _RAMP + 0.5).clamp(0, 1)

    def with_slope(x: Any, y: Any, slope: Any, inplace: bool) -> Any:
        y = y + slope * (x - x.detach()).nan_to_num(0.0)
        return x.copy_(y) if inplace else y

    def relu(inplace: bool) -> Any:
        def replacement(original: Any) -> Any:
            return lambda input: (
                with_slope(input, input.detach().clamp(min=0), ramp(input), inplace)
                if input.requires_grad and not torch.jit.is_tracing()  # torch checks a trace without gradients
                else original(input)
            )

        return replacement

    def leaky_relu(original: Any) -> Any:
        def smooth(input: Any, negative_slope: float = 0.01, inplace: bool = False) -> Any:
            slope = negative_slope + (1 - negative_slope) * ramp(input)
            return with_slope(input, original(input.detach(), negative_slope), slope, inplace)

        return smooth

    def hardtanh(original: Any) -> Any:
        def smooth(input: Any, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Any:
            slope = ramp(input, min_val) - ramp(input, max_val)
            return with_slope(input, original(input.detach(), min_val, max_val), slope, inplace)

        return smooth

    def max_pool(original: Any) -> Any:
        def smooth(input: Any, kernel_size: Any, stride: Any = None, padding: Any = 0, *a: Any, **k: Any) -> Any:
            y = original(input, kernel_size, stride, padding, *a, **k)
            mean = functional.avg_pool2d(input, kernel_size, stride, padding)
            return y.detach() + (mean - mean.detach()) if torch.is_tensor(y) and y.shape == mean.shape else y

        return smooth

    for owner in (torch, torch.Tensor):
        substitute(owner, "relu", relu(inplace=False))
        substitute(owner, "relu_", relu(inplace=True))
    substitute(functional, "leaky_relu", leaky_relu)
    substitute(functional, "hardtanh", hardtanh)
    substitute(functional, "max_pool2d", max_pool)
