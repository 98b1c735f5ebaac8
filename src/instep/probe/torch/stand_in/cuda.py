"""What `torch.cuda` and `torch.accelerator` answer the script."""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn

import torch

from instep.probe import frames
from instep.probe.session import current_session
from instep.probe.torch.stand_in.devices import Device, is_the_scripts, note, substitute

_NAME = "CPU standing in for a GPU"
_MEMORY = 80 * 2**30


class NeedsGpuError(RuntimeError, AssertionError):
    """It is both of the kinds that torch raises without a GPU, as libraries catch them to look for one."""


class Event:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._time = time.perf_counter()

    def record(self, stream: Any = None) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, end_event: Event) -> float:
        return 1000 * (end_event._time - self._time)

    def query(self) -> bool:
        return True

    def synchronize(self, *_: Any) -> None:
        """The CPU has finished everything that it was given."""

    wait = synchronize


class Stream(contextlib.nullcontext[None]):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event

    query = Event.query
    synchronize = wait_stream = wait_event = Event.synchronize


class _CurrentDevice:
    index = 0

    def set(self, device: Any = None, *_: Any, **__: Any) -> None:
        index = device if isinstance(device, int) else Device(device).index
        self.index = self.index if index is None else index


def _count() -> int:
    plan = current_session().plan
    return int(os.environ.get("LOCAL_WORLD_SIZE") or plan.ranks_here) + plan.spare_devices


def _properties(*_: Any, **__: Any) -> SimpleNamespace:
    return SimpleNamespace(name=_NAME, major=8, minor=0, total_memory=_MEMORY, multi_processor_count=1)


def _always(value: Any) -> Callable[..., Any]:
    return lambda *_, **__: value


def _refuse(name: str, *_: Any, **__: Any) -> NoReturn:
    own = frames.users_frames(sys._getframe())
    where = f" ({frames.describe(own[0].f_code.co_filename, own[0].f_lineno)})" if own else ""
    raise NeedsGpuError(
        f"{name} needs a real GPU, and instep has no stand-in for it on CPU ranks{where}. "
        "Turn that part off with the script's own options, or run the check on a machine with GPUs."
    )


_NOTHING = ["init", "synchronize", "empty_cache", "empty_host_cache", "ipc_collect", "set_stream", "set_rng_state"]
_NOTHING += ["set_rng_state_all", "set_per_process_memory_fraction", "set_sync_debug_mode", "reset_peak_memory_stats"]
_NOTHING += ["reset_max_memory_allocated", "reset_max_memory_cached", "reset_accumulated_memory_stats"]
_ZERO = [f"{most}memory_{kind}" for most in ("", "max_") for kind in ("allocated", "reserved", "cached")]
_ZERO += ["utilization", "memory_usage", "temperature", "power_draw"]
_ANSWERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_NOTHING, _always(None)),
    **dict.fromkeys(_ZERO, _always(0)),
    **dict.fromkeys(["is_available", "is_initialized", "is_bf16_supported", "is_tf32_supported"], _always(True)),
    **dict.fromkeys(["current_stream", "default_stream", "stream"], Stream),
    **dict.fromkeys(["mem_get_info", "get_memory_info"], _always((_MEMORY, _MEMORY))),
    "device_count": _count,
    "current_accelerator": _always(Device("cuda")),
    "get_device_name": _always(_NAME),
    "get_device_capability": _always((8, 0)),
    "get_device_properties": _properties,
    "is_current_stream_capturing": _always(False),
    "initial_seed": lambda: torch.initial_seed(),
    "get_rng_state": lambda *_, **__: torch.get_rng_state(),
    "get_rng_state_all": lambda: [torch.get_rng_state()],
    "memory_stats": lambda *_, **__: collections.defaultdict(int),
    "memory_summary": _always(_NAME),
    "make_graphed_callables": lambda callables, *_, **__: callables,
}
_CLASSES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["Stream", "device", "device_of", "device_index"], Stream),
    "Event": Event,
    **{name: functools.partial(_refuse, f"torch.cuda.{name}") for name in ("CUDAGraph", "graph", "MemPool")},
}


def answer(owner: Any, name: str, stand_in: Callable[..., Any]) -> None:
    """Gives the script the stand-in's answer, and everyone else the real one."""

    def make(original: Any) -> Callable[..., Any]:
        def either(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not is_the_scripts(sys._getframe(1)):
                return original(*args, **kwargs)
            note()
            return stand_in(*args, **kwargs)

        return either

    substitute(owner, name, make)


def _answer_for_class(owner: Any, name: str, stand_in: Callable[..., Any]) -> None:
    if (original := getattr(owner, name, None)) is None:
        return
    create = original.__new__

    def new(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_the_scripts(sys._getframe(1)):
            note()
            return stand_in(*args, **kwargs)
        return create(kind) if create is object.__new__ else create(kind, *args, **kwargs)

    original.__new__ = staticmethod(new)


def install() -> None:
    current = _CurrentDevice()
    answers: dict[str, Callable[..., Any]] = {
        **_ANSWERS,
        **dict.fromkeys(["set_device", "set_device_index", "set_device_idx"], current.set),
        **dict.fromkeys(["current_device", "current_device_index", "current_device_idx"], lambda: current.index),
    }
    for owner in (torch.cuda, torch.accelerator) if hasattr(torch, "accelerator") else (torch.cuda,):
        for name, stand_in in answers.items():
            answer(owner, name, stand_in)
        for name, stand_in in _CLASSES.items():
            _answer_for_class(owner, name, stand_in)
    for name in ("range_push", "range_pop", "range_start", "range_end", "mark"):
        setattr(torch.cuda.nvtx, name, _always(0))
    for name in ("start", "stop"):
        setattr(torch.cuda.profiler, name, _always(None))
    answer(torch.backends.cudnn, "is_available", _always(True))
    answer(torch.cuda.nccl, "version", _always((2, 28, 0)))
    # torch calls this before anything else touches a GPU.
    torch.cuda._lazy_init = functools.partial(_refuse, "A call into CUDA")
