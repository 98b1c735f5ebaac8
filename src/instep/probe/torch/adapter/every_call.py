"""Sees every call of torch within a few steps, and whose code made it."""

from __future__ import annotations

import functools
import linecache
import os
import sys
import threading
import zlib
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.overrides import TorchFunctionMode

from instep.probe import events, frames
from instep.probe.hooks import unpatched, wrap
from instep.probe.session import Session
from instep.probe.torch import fingerprints
from instep.probe.torch.adapter.calls import COLLECTIVES, NEWER_COLLECTIVES
from instep.probe.torch.adapter.fetching import Fetching
from instep.probe.torch.adapter.models import Models
from instep.probe.torch.events import Backward, BackwardEnded, Batch, Call, Clipping, Forward, StepEnded, Update
from instep.records.computation import Site

_VIEWS = {"T", "mT", "H", "mH", "data", "real", "imag"}  # the attributes that give a tensor's values
_ONLY_LOOK = {"__set__", "size", "dim", "numel", "item", "backward", "__format__", "__repr__", "__len__", "__hash__"}
_THE_PROBES_OWN = (events.__file__, fingerprints.__file__)  # calls, if these are on the stack
_TORCH = os.path.join(os.path.dirname(torch.__file__), "")
_LAYERS = os.path.join(os.path.dirname(nn.modules.__file__), "")


class EveryCall(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, session: Session, models: Models, fetching: Fetching, records: range) -> None:
        super().__init__()
        self._send, self._models, self._fetching = session.events.send, models, fetching
        self._records, self._ended = records, 0
        self._is_computing = self._is_inside = False
        for beginning in (Batch, Forward, BackwardEnded):
            session.events.on(beginning, lambda _: setattr(self, "_is_computing", True))
        for end in (Backward, Clipping, Update):
            session.events.on(end, lambda _: setattr(self, "_is_computing", False))
        session.events.on(StepEnded, lambda _: setattr(self, "_ended", self._ended + 1))
        # A control may make several calls of one, and on one side alone.
        for name in [name for name, value in vars(nn.functional).items() if unpatched(value) is not value]:
            wrap(nn.functional, name, functools.partial(self._whole, name))
        for name in (*COLLECTIVES, *NEWER_COLLECTIVES, "broadcast") if dist.is_available() else ():
            wrap(dist, name, functools.partial(self._whole, name, writes=True), optional=True)
        apply = vars(torch.autograd.Function)["apply"]  # a class method, written in C since torch 2.14
        torch.autograd.Function.apply = classmethod(functools.partial(self._custom, apply))
        self.__enter__()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == "__get__":
            name = getattr(function.__self__, "__name__", "")
            if name not in _VIEWS:
                return function(*args, **kwargs)
        function = unpatched(function)  # torch names the patch that this call has already passed through
        return function(*args, **kwargs) if name in _ONLY_LOOK else self._whole(name, function, *args, **kwargs)

    def _whole(self, name: str, function: Any, /, *args: Any, writes: bool = False, **kwargs: Any) -> Any:
        if (call := self._begin(name, args, kwargs, writes)) is None:
            return function(*args, **kwargs)
        return self._end(call, self._unseen(lambda: function(*args, **kwargs)))

    def _custom(self, apply: Any, kind: type, /, *args: Any, **kwargs: Any) -> Any:
        """The calls of its forward pass are seen too."""
        call = self._begin(kind.__name__, args, kwargs, writes=False)
        result = apply.__get__(None, kind)(*args, **kwargs)
        return self._end(call, result) if call else result

    def _begin(self, name: str, args: Any, kwargs: Any, writes: bool) -> Call | None:
        is_wanted = self._is_computing and self._ended in self._records
        is_wanted = is_wanted or (name == "register_hook" and isinstance(args[0], nn.Parameter))  # it stays for good
        if self._is_inside or self._fetching.active or not is_wanted:
            return None
        if threading.current_thread() is not threading.main_thread() or torch.jit.is_tracing():
            return None
        outer = list(frames.outwards(sys._getframe()))
        if any(frame.f_code.co_filename in _THE_PROBES_OWN for frame in outer):
            return None
        site = self._site(outer)
        line = site.library_line or site.line
        code = zlib.crc32(linecache.getline(*line).strip().encode()) if line else 0
        call = Call(name, site, code, [*args, *kwargs.values()], writes)
        self._unseen(lambda: self._send(call))
        return call

    def _end(self, call: Call, result: Any) -> Any:
        self._unseen(lambda: call.see_result(result))
        return result

    def _unseen(self, work: Callable[[], Any]) -> Any:
        self._is_inside = True
        try:
            return work()
        finally:
            self._is_inside = False

    def _site(self, outer: list[FrameType]) -> Site:
        module = library_line = None
        for place, frame in enumerate(outer):
            module, file = module or self._module_in(frame), frame.f_code.co_filename
            if frames.is_users(file):
                line_module = next(filter(None, map(self._module_in, outer[place:])), None)
                return Site(module or line_module, frames.line_of(frame), line_module, library_line)
            if library_line is None and _is_a_librarys(file):
                library_line = frames.line_of(frame)
        return Site(module, library_line=library_line)

    def _module_in(self, frame: FrameType) -> str | None:
        is_a_method = frame.f_code.co_varnames[:1] == ("self",)
        return self._models.path_of(frame.f_locals.get("self")) if is_a_method else None


def _is_a_librarys(file: str) -> bool:
    """Of torch's own code, only its layers say anything."""
    if file.startswith(_TORCH):
        return file.startswith(_LAYERS) and os.path.basename(file) != "module.py"
    return "-packages" + os.sep in file and not file.startswith(frames.PROBE_FOLDER)
