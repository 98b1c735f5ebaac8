"""Stands around each outermost call of a model in training."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from instep.library.gpus import own_gpu
from instep.library.values import is_instance
from instep.probe.hooks import when_imported
from instep.probe.torch import generators
from instep.probe.torch.adapter.models import is_engine

_plain = nn.Module.__call__


def unwrapped(module: nn.Module) -> nn.Module:
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrapped(module.module)
    return unwrapped(module._orig_mod) if "_orig_mod" in module._modules else module


def core(module: nn.Module) -> nn.Module:
    """The script's own model. Within FSDP1 or DeepSpeed it can't be called by itself."""
    module = unwrapped(module)
    is_flat = is_instance(module, "torch.distributed.fsdp", "FullyShardedDataParallel")
    return core(module.module) if is_flat or is_engine(module) else module


def run(module: nn.Module, args: Any, kwargs: Any) -> Any:
    """Calls the module unwatched. That makes its inner calls free, and leaves nothing for torch.compile to trace."""
    before, nn.Module.__call__ = nn.Module.__call__, _plain
    try:
        return _plain(module, *args, **kwargs)
    finally:
        nn.Module.__call__ = before


@contextlib.contextmanager
def seeded(number: int) -> Iterator[None]:
    """Within the block all draws follow from that number. The script's own sequence goes on as if there were none."""
    with generators.borrowed():
        generators.seed(number)
        if torch.cuda.is_initialized():
            torch.cuda.default_generators[own_gpu().index].manual_seed(number)
        yield


def intercept(around: Callable[[nn.Module, Any, Any], Any]) -> None:
    """`around(module, args, kwargs)` takes the place of such a call, and makes it through `run`."""

    def call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or nn.Module.__call__ is _plain or not _is_trained(module):
            return _plain(module, *args, **kwargs)
        return around(module, args, kwargs)

    nn.Module.__call__ = call
    when_imported("torch._dynamo", lambda dynamo: dynamo.eval_frame.skip_code(call.__code__))


def stand_aside() -> None:
    nn.Module.__call__ = _plain


def _is_trained(module: nn.Module) -> bool:
    if not torch.is_grad_enabled() or threading.current_thread() is not threading.main_thread():
        return False
    if torch._C._current_graph_task_id() != -1:  # activation checkpointing repeats a call in the backward pass
        return False
    inner = unwrapped(module)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        # Under DDP, Lightning has `forward` stand for the whole training step. The model is called within.
        if isinstance(inner, getattr(sys.modules.get(package), "LightningModule", ())) and "forward" in vars(inner):
            return False
    return any(tensor.requires_grad for tensor in module.parameters())
