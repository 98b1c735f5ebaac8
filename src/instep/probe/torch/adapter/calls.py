"""Calls of the script's that are each one event. A function is patched only if somebody listens."""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

from instep.library import torch_homes
from instep.probe import frames
from instep.probe.hooks import substitute, wrap, wrap_once_imported
from instep.probe.session import Session
from instep.probe.torch.adapter.models import Models
from instep.probe.torch.compilers import is_real, untraced
from instep.probe.torch.events import (
    BatchNormalised,
    Clipping,
    Collective,
    HalfReduction,
    Materialised,
    PlateauDecision,
    Reduced,
    SchedulerMade,
    WrappedInDdp,
)
from instep.probe.torch.sketches import HALF

COLLECTIVES = ["all_reduce", "reduce", "all_gather", "all_gather_into_tensor", "all_gather_object", "gather"]
COLLECTIVES += ["gather_object", "reduce_scatter", "reduce_scatter_tensor", "all_to_all", "all_to_all_single"]
NEWER_COLLECTIVES = ["all_gather_single", "reduce_scatter_single"]
_FEW = 64


def _are_few_numbers(tensor: Any) -> bool:
    """Gradients are off within a custom function, whose backward pass may make a collective too."""
    return is_real(tensor) and torch.is_grad_enabled() and not tensor.requires_grad and tensor.numel() <= _FEW


def install(session: Session, models: Models) -> None:
    events = session.events

    def collective(name: str, original: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            events.send(Collective(name, args[0] if args else None))
        result = original(*args, **kwargs)
        if name == "all_reduce" and result is None and args and events.is_heard(Reduced) and _are_few_numbers(args[0]):
            is_a_sum = (args[1] if len(args) > 1 else kwargs.get("op", dist.ReduceOp.SUM)) == dist.ReduceOp.SUM
            events.send(Reduced(frames.position(sys._getframe()), args[0], is_a_sum))
        return result

    def clip(is_by_norm: bool, original: Any, parameters: Any, *args: Any, **kwargs: Any) -> Any:
        parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        if not torch.compiler.is_compiling():
            events.send(Clipping(parameters, kwargs.get("max_norm", next(iter(args), None)) if is_by_norm else None))
        return original(parameters, *args, **kwargs)

    def clip_by_accelerate(original: Any, accelerator: Any, parameters: Any, max_norm: Any, *a: Any, **k: Any) -> Any:
        events.send(Clipping([], max_norm))  # under DeepSpeed it gets no further
        return original(accelerator, parameters, max_norm, *a, **k)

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

    def make_scheduler(original: Any, scheduler: Any, /, *args: Any, **kwargs: Any) -> None:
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
        for name in COLLECTIVES:
            wrap(dist, name, functools.partial(collective, name))
        for name in NEWER_COLLECTIVES:
            wrap(dist, name, functools.partial(collective, name), optional=True)
    if events.is_heard(HalfReduction):
        wrap(nn.parallel.DistributedDataParallel, "register_comm_hook", reduce_otherwise)
        wrap_once_imported(f"{torch_homes.of_fsdp2()}:MixedPrecisionPolicy.__init__", shard_in_precision, optional=True)
    if events.is_heard(SchedulerMade):
        for kind in ("LRScheduler", "SequentialLR"):
            wrap(getattr(torch.optim.lr_scheduler, kind), "__init__", make_scheduler)
    if events.is_heard(Clipping):
        for owner, name in (
            (nn.utils, "clip_grad_norm_"),
            (nn.utils, "clip_grad_value_"),
            (nn.utils.clip_grad, "clip_grad_norm_"),
        ):
            wrap(owner, name, functools.partial(clip, name == "clip_grad_norm_"))
        wrap(nn.utils, "clip_grads_with_norm_", functools.partial(clip, True), optional=True)
        wrap_once_imported("accelerate.accelerator:Accelerator.clip_grad_norm_", clip_by_accelerate, optional=True)
    if events.is_heard(WrappedInDdp):
        wrap(nn.parallel.DistributedDataParallel, "__init__", wrap_in_ddp)
    if events.is_heard(Materialised):
        wrap(nn.Module, "to_empty", to_empty)
    if events.is_heard(PlateauDecision):
        wrap(torch.optim.lr_scheduler.ReduceLROnPlateau, "step", decide)
    if events.is_heard(BatchNormalised):
        substitute(functional, "batch_norm", batch_norm)
