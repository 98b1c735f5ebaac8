"""Metrics that are right on any number of ranks. Without other ranks, nothing here changes a value."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from instep.library.ranks import check_operation, gather, sync
from instep.library.values import convert_to_numpy, convert_to_tensor, framework_for, is_torch, leaves, to_framework

__all__ = ["convert_to_numpy", "convert_to_tensor", "gather", "numpy_metric", "sync", "tensor_metric"]


def tensor_metric(function: Callable[..., Any] | str | None = None, *, op: Any = "sum", group: Any = None) -> Any:
    """Makes a metric of a function of tensors: its inputs and output become tensors, and the output is reduced.

    Use it as `@tensor_metric` or `@tensor_metric(op="mean")`.
    """
    return _metric(function, op, group, takes_arrays=False)


def numpy_metric(function: Callable[..., Any] | str | None = None, *, op: Any = "sum", group: Any = None) -> Any:
    """As `tensor_metric`, for a function of NumPy arrays. The metric still returns tensors."""
    return _metric(function, op, group, takes_arrays=True)


def _metric(function: Callable[..., Any] | str | None, op: Any, group: Any, *, takes_arrays: bool) -> Any:
    operation = check_operation(function if isinstance(function, str) else op)

    def decorate(plain: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(plain)
        def metric(*args: Any, **kwargs: Any) -> Any:
            given = (args, kwargs)
            framework = framework_for(given)
            device = next((value.device for _, value in leaves(given) if is_torch(value)), None)
            args, kwargs = convert_to_numpy(given) if takes_arrays else to_framework(framework, given, device=device)
            output = plain(*args, **kwargs)
            output = to_framework(framework, output, device=device) if framework else convert_to_numpy(output)
            return sync(output, operation, group=group)

        return metric

    return decorate(function) if callable(function) else decorate
