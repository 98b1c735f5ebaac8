"""Keeps a training to float32: in half precision, rounding is as large as a subtle fault."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import nn

from instep.library import torch_homes
from instep.probe.hooks import substitute, wrap, wrap_once_imported
from instep.probe.session import Session
from instep.probe.torch import tf32
from instep.probe.torch.adapter.models import Models
from instep.probe.torch.compilers import applied
from instep.probe.torch.events import Forward
from instep.probe.torch.sketches import HALF
from instep.records.facts import Applied

_DEEPSPEEDS_PRECISIONS = ("fp16", "bf16", "bfloat16", "torch_autocast")


def leave_out_hooks(session: Session, kind: str) -> None:
    """DDP's hooks that compress the gradients, by a part of their name."""

    def register(original: Any, wrapper: Any, state: Any, hook: Any) -> None:
        if kind in getattr(hook, "__qualname__", ""):
            applied(session, Applied.NO_COMPRESSION)
        else:
            original(wrapper, state, hook)

    wrap(nn.parallel.DistributedDataParallel, "register_comm_hook", register)


def install(session: Session, models: Models) -> None:
    def autocast(original: Any) -> Any:
        def off(self: Any, *args: Any, **kwargs: Any) -> None:
            original(self, *args, **kwargs)
            if getattr(self, "_enabled", False):
                applied(session, Applied.NO_AUTOCAST)
                self._enabled = False

        return off

    def full(value: Any) -> Any:
        if isinstance(value, torch.dtype) and value in HALF:
            applied(session, Applied.NO_HALF_PRECISION)
            return torch.float32
        return value

    def to(original: Any) -> Any:
        def convert(self: Any, *args: Any, **kwargs: Any) -> Any:
            if "dtype" in kwargs:
                kwargs["dtype"] = full(kwargs["dtype"])
            return original(self, *[full(value) for value in args], **kwargs)

        return convert

    def halve(original: Any) -> Any:
        return lambda self, *args, **kwargs: self.to(torch.bfloat16)

    def widen(module: nn.Module) -> None:
        if any(tensor.dtype in HALF for tensor in module.parameters()):
            module.to(torch.bfloat16)

    def ddp(original: Any, wrapper: Any, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        widen(module)
        original(wrapper, module, *args, **kwargs)

    def optimizer_group(original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        half = [tensor for tensor in optimizer.param_groups[-1]["params"] if tensor.dtype in HALF]
        for root in models.owners(half):
            widen(root)

    def sharding_policy(original: Any, policy: Any, *args: Any, **kwargs: Any) -> None:
        original(policy, *args, **kwargs)
        for setting in dataclasses.fields(policy):
            object.__setattr__(policy, setting.name, full(getattr(policy, setting.name)))

    def engine_settings(original: Any, config: Any, settings: dict[str, Any]) -> None:
        if any((settings.get(name) or {}).get("enabled") is True for name in _DEEPSPEEDS_PRECISIONS):
            applied(session, Applied.NO_MIXED_PRECISION)
        left_out = (*_DEEPSPEEDS_PRECISIONS, "communication_data_type", "data_types")
        original(config, {name: value for name, value in settings.items() if name not in left_out})

    def scaler(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if self.is_enabled():  # near overflow, the sides would skip different steps
            self._init_scale, self._growth_interval = min(self._init_scale, 2.0**16), 2**30

    def without_tf32(event: Forward) -> None:
        if event.with_gradients:
            tf32.turn_off()

    if session.plan.gpu:
        session.events.on(Forward, without_tf32)
    wrap(torch.amp.GradScaler, "__init__", scaler)
    substitute(torch.amp.autocast_mode.autocast, "__init__", autocast)
    substitute(torch.Tensor, "to", to)
    for name in ("half", "bfloat16"):
        substitute(torch.Tensor, name, halve)
    wrap(torch, "set_default_dtype", lambda original, dtype: original(full(dtype)))
    wrap(nn.parallel.DistributedDataParallel, "__init__", ddp)
    leave_out_hooks(session, "16_compress")
    wrap(torch.optim.Optimizer, "add_param_group", optimizer_group)
    for policy in (f"{torch_homes.of_fsdp2()}:MixedPrecisionPolicy", "torch.distributed.fsdp:MixedPrecision"):
        wrap_once_imported(f"{policy}.__init__", sharding_policy, optional=True)
    wrap_once_imported("deepspeed.runtime.config:DeepSpeedConfig._initialize_params", engine_settings)
    wrap(torch, "set_float32_matmul_precision", lambda original, precision: original("highest"))
