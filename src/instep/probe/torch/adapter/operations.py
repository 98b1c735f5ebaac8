"""Sees where data meets the tensors that need gradients: inputs, labels, masks and noise, wherever they came from."""

from __future__ import annotations

import collections
import os
import re
import sys
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from instep.probe import frames
from instep.probe.session import Session
from instep.probe.torch.adapter.counts import count_in
from instep.probe.torch.compilers import is_real
from instep.probe.torch.events import Averaged, BackwardEnded, Operation, Prepared

_ONLY_LOOK = {"__get__", "__set__", "size", "dim", "numel", "item", "detach", "backward", "__format__", "__repr__"}
_KEEP_STATISTICS = {"batch_norm", "instance_norm"}  # of one dimension, which a training's result doesn't depend on
_IN_PLACE = re.compile(r"[a-z]\w*_|__i[a-z]+__|__setitem__")
_PASS_CALLS_ON = (torch.overrides.__file__, frames.PROBE_FOLDER)
_TORCH_AND_PROBE = (os.path.join(os.path.dirname(torch.__file__), ""), frames.PROBE_FOLDER)


class Operations(TorchFunctionMode):  # type: ignore[misc]
    """Slow, so only for the few steps of a replay."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._send = session.events.send
        self._calls: collections.Counter[str] = collections.Counter()
        session.events.on(BackwardEnded, lambda _: self._calls.clear())
        self.__enter__()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        only_looks = name in _ONLY_LOOK and (name != "detach" or args[0].requires_grad)
        if only_looks or not torch.is_grad_enabled() or torch.jit.is_tracing():
            return function(*args, **kwargs)
        operands = [item for value in (*args, *kwargs.values()) for item in _items(value)]
        tensors = [item for item in operands if isinstance(item, torch.Tensor)]
        if not any(tensor.requires_grad for tensor in tensors):
            result = function(*args, **kwargs)
            if tensors and all(isinstance(one, torch.Tensor) and _is_plain(one) for one in (result, *tensors)):
                self._send(Prepared(tensors, result))
            return result
        given = [t for t in tensors if _is_data(t) and not (name in _KEEP_STATISTICS and t.dim() == 1)]
        data = [tensor for tensor in given if tensor.numel() > 1]
        numbers = [item for item in operands if type(item) in (int, float)]
        numbers += [tensor.item() for tensor in given if tensor.numel() == 1 and not tensor.is_complex()]
        weights = [tensor for tensor in tensors if isinstance(tensor, nn.Parameter) and tensor.requires_grad]
        computed = [tensor for tensor in tensors if tensor.grad_fn is not None and _is_plain(tensor)]
        activations = sum(
            float(tensor.detach().abs().nan_to_num(0, 0, 0).sum(dtype=torch.float32)) for tensor in computed
        )
        event = self._send(Operation(self._place(name), list(data), numbers, weights, activations))
        in_place = args[0] if args and _IN_PLACE.fullmatch(name) else None  # the script goes on using that one
        replaced: dict[int, Any] = {
            id(own): new for own, new in zip(data, event.data, strict=True) if new is not own and own is not in_place
        }
        replaced |= {id(own): event.sizes[own] for own in operands if type(own) in (int, float) and own in event.sizes}
        if replaced:
            args = [_replacing(value, replaced) for value in args]
            kwargs = {key: _replacing(value, replaced) for key, value in kwargs.items()}
        result = function(*args, **kwargs)
        is_a_term = isinstance(result, torch.Tensor) and _is_plain(result) and result.grad_fn and result.numel() == 1
        if is_a_term and not result.is_complex() and (count := count_in(name, args, kwargs)):
            self._send(Averaged(_asking_place(), count, result))
        return result

    def _place(self, name: str) -> str:
        outer = frames.outwards(sys._getframe())
        caller = next(frame for frame in outer if not frame.f_code.co_filename.startswith(_PASS_CALLS_ON))
        line = f"{name} {caller.f_code.co_filename}:{caller.f_lineno}"
        self._calls[line] += 1
        return f"{line} {self._calls[line]}"


def _asking_place() -> str:
    """The innermost outside of torch."""
    outer = frames.outwards(sys._getframe())
    caller = next(frame for frame in outer if not frame.f_code.co_filename.startswith(_TORCH_AND_PROBE))
    return f"{os.path.basename(caller.f_code.co_filename)}:{caller.f_lineno} {caller.f_lasti}"


def _items(value: Any) -> Any:
    return value if type(value) in (list, tuple) else [value]


def _is_data(tensor: torch.Tensor) -> bool:
    """Frozen weights are none: they are compared at the start, and may be too large to keep."""
    return _is_plain(tensor) and not tensor.requires_grad and not isinstance(tensor._base, nn.Parameter)


def _is_plain(tensor: torch.Tensor) -> bool:
    return is_real(tensor) and tensor.layout == torch.strided and not tensor.is_nested


def _replacing(value: Any, replaced: dict[int, Any]) -> Any:
    if type(value) in (list, tuple):
        return type(value)(replaced.get(id(item), item) for item in value)
    return replaced.get(id(value), value)
