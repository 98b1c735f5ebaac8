"""Calls of the script's that are each one event. A function is patched only if somebody listens."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

from instep.probe.hooks import substitute, wrap, wrap_once_imported
from instep.probe.session import Session
from instep.probe.torch.adapter.models import Models
from instep.probe.torch.compilers import untraced
from instep.probe.torch.events import (
    BatchNormalised,
    Clipping,
    Collective,
    HalfReduction,
    Materialised,
    PlateauDecision,
    SchedulerMade,
    WrappedInDdp,
)
from instep.probe.torch.sketches import HALF

_COLLECTIVES = ["all_reduce", "reduce", "all_gather", "all_gather_into_tensor", "all_gather_object", "gather"]
_COLLECTIVES += ["gather_object", "reduce_scatter", "reduce_scatter_tensor", "all_to_all", "all_to_all_single"]
_NEWER_COLLECTIVES = ["all_gather_single", "reduce_scatter_single"]


def install(session: Session, models: Models) -> None:
    events = session.events

    def collective(name: str, original: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            events.send(Collective(name, args[0] if args else None))
        return original(*args, **kwargs)

    def clip(original: Any, parameters: Any, *args: Any, **kwargs: Any) -> Any:
        parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        if not torch.compiler.is_compiling():
            events.send(Clipping(parameters))
        return original(parameters, *args, **kwargs)

    def wrap_in_ddp(original: Any, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        events.send(WrappedInDdp())

    def reduce_otherwise(original: Any, *args: Any, **kwargs: Any) -> None:
        events.send(HalfReduction())
        original(*args, **kwargs)

    def shard_in_precision(original: Any, policy: Any, *args: Any, **kwargs: Any) -> None:
        original(policy, *args, **kwargs)
        if (policy.reduce_dtype or policy.param_dtype) in HALF:
            events.send(HalfReduction())

    def make_scheduler(original: Any, scheduler: Any, *args: Any, **kwargs: Any) -> None:
        original(scheduler, *args, **kwargs)
        events.send(SchedulerMade(scheduler))

    def to_empty(original: Any, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        events.send(Materialised(module))
        return original(module, *args, **kwargs)

    def decide(original: Any, scheduler: Any, metrics: Any, *args: Any, **kwargs: Any) -> Any:
        events.send(PlateauDecision(metrics))
        return original(scheduler, metrics, *args, **kwargs)

    @untraced
    def normalises(weight: Any, size: int) -> None:
        events.send(BatchNormalised(models.layer_of(weight), size))

    def batch_norm(original: Any) -> Any:
        def seen(input: Any, running_mean: Any, running_var: Any, weight: Any = None, *a: Any, **k: Any) -> Any:
            if a[1] if len(a) > 1 else k.get("training", False):
                normalises(weight, input.shape[0])
            return original(input, running_mean, running_var, weight, *a, **k)

        return seen

    if events.is_heard(Collective) and dist.is_available():
        for name in _COLLECTIVES:
            wrap(dist, name, functools.partial(collective, name))
        for name in _NEWER_COLLECTIVES:
            wrap(dist, name, functools.partial(collective, name), optional=True)
    if events.is_heard(HalfReduction):
        wrap(nn.parallel.DistributedDataParallel, "register_comm_hook", reduce_otherwise)
        wrap_once_imported("torch.distributed.fsdp:MixedPrecisionPolicy.__init__", shard_in_precision, optional=True)
    if events.is_heard(SchedulerMade):
        for kind in ("LRScheduler", "SequentialLR"):
            wrap(getattr(torch.optim.lr_scheduler, kind), "__init__", make_scheduler)
    if events.is_heard(Clipping):
        for owner, name in (
            (nn.utils, "clip_grad_norm_"),
            (nn.utils, "clip_grad_value_"),
            (nn.utils.clip_grad, "clip_grad_norm_"),
        ):
            wrap(owner, name, clip)
        wrap(nn.utils, "clip_grads_with_norm_", clip, optional=True)
    if events.is_heard(WrappedInDdp):
        wrap(nn.parallel.DistributedDataParallel, "__init__", wrap_in_ddp)
    if events.is_heard(Materialised):
        wrap(nn.Module, "to_empty", to_empty)
    if events.is_heard(PlateauDecision):
        wrap(torch.optim.lr_scheduler.ReduceLROnPlateau, "step", decide)
    if events.is_heard(BatchNormalised):
        substitute(functional, "batch_norm", batch_norm)
