"""Sees each outermost call of a model, at no cost to the calls within it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from instep.probe.hooks import when_imported

_plain_call = nn.Module._call_impl


class ForwardHook:
    def __init__(self, listener: Callable[[nn.Module, Any], None]) -> None:
        self._on = True

        def notify(module: nn.Module, inputs: Any) -> bool:
            in_main = threading.current_thread() is threading.main_thread()
            if is_model := in_main and next(module.parameters(), None) is not None:
                listener(module, inputs)
            return is_model

        def outermost_call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return _plain_call(module, *args, **kwargs)
            if not self._on or not notify(module, (args, kwargs)):
                return _plain_call(module, *args, **kwargs)
            # Stepping aside makes the inner calls free, and leaves nothing for torch.compile to trace.
            nn.Module._call_impl = _plain_call
            try:
                return _plain_call(module, *args, **kwargs)
            finally:
                nn.Module._call_impl = outermost_call if self._on else _plain_call

        def hide_from_the_compiler(dynamo: Any) -> None:
            nonlocal notify
            dynamo.eval_frame.skip_code(outermost_call.__code__)
            notify = dynamo.disable(notify)

        nn.Module._call_impl = outermost_call
        when_imported("torch._dynamo", hide_from_the_compiler)

    def remove(self) -> None:
        if self._on:
            self._on, nn.Module._call_impl = False, _plain_call
