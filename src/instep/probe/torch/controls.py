"""What the step check changes on both sides, so that a legitimate difference doesn't look like a fault."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from instep.probe import recorder
from instep.probe.hooks import when_imported, wrap
from instep.probe.torch import models, shards
from instep.probe.torch.patches import patch
from instep.records.plan import Plan

_HALF = (torch.float16, torch.bfloat16)
_UNNAMED = "unnamed"  # a layer without weights, or one that torch.compile is tracing
_RAMP = 0.1  # the width over which ReLU's slope rises from 0 to 1


def install(plan: Plan) -> None:
    _turn_dropout_off()
    _keep_to_float32()
    patch(functional, "batch_norm", _batch_norm)
    if plan.is_reference:
        wrap(torch, "compile", _compile)
    if plan.controls.smooth_kinks:
        _smooth_kinks()


def _applied(control: str) -> None:
    if not torch.compiler.is_compiling():
        recorder.current().add_to_fact("controls", control)


def _turn_dropout_off() -> None:
    def dropout(original: Any) -> Any:
        def off(input: Any, p: float = 0.5, training: bool = True, *args: Any, **kwargs: Any) -> Any:
            if p > 0 and kwargs.get("train", training):
                _applied("dropout off")
            return input

        return off

    def attention(original: Any) -> Any:
        def off(
            query: Any, key: Any, value: Any, attn_mask: Any = None, dropout_p: float = 0, *a: Any, **k: Any
        ) -> Any:
            if dropout_p > 0:
                _applied("dropout off")
            return original(query, key, value, attn_mask, 0.0, *a, **k)

        return off

    def recurrent(original: Any, module: Any, *args: Any, **kwargs: Any) -> None:
        original(module, *args, **kwargs)
        if module.dropout > 0:
            _applied("dropout off")
            module.dropout = 0.0

    for name in ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout"):
        patch(functional, name, dropout)
    patch(torch, "dropout", dropout)
    patch(functional, "scaled_dot_product_attention", attention)
    wrap(nn.RNNBase, "__init__", recurrent)


def _keep_to_float32() -> None:
    """In half precision, rounding is as large as a subtle fault."""

    def autocast(original: Any) -> Any:
        def off(self: Any, *args: Any, **kwargs: Any) -> None:
            original(self, *args, **kwargs)
            if getattr(self, "_enabled", False):
                _applied("float32 in place of autocast")
                self._enabled = False

        return off

    def full(value: Any) -> Any:
        if isinstance(value, torch.dtype) and value in _HALF:
            _applied("float32 in place of half precision")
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
        if any(tensor.dtype in _HALF for tensor in module.parameters()):
            module.to(torch.bfloat16)

    def ddp(original: Any, wrapper: Any, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        widen(module)
        original(wrapper, module, *args, **kwargs)

    def optimizer_group(original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        half = [tensor for tensor in optimizer.param_groups[-1]["params"] if tensor.dtype in _HALF]
        for root in models.owners(half):
            widen(root)

    def communication_hook(original: Any, wrapper: Any, state: Any, hook: Any) -> None:
        if any(lossy in getattr(hook, "__qualname__", "") for lossy in ("16_compress", "powerSGD")):
            _applied("gradient compression off")
        else:
            original(wrapper, state, hook)

    def sharding_policy(original: Any, policy: Any, *args: Any, **kwargs: Any) -> None:
        original(policy, *args, **kwargs)
        for setting in dataclasses.fields(policy):
            object.__setattr__(policy, setting.name, full(getattr(policy, setting.name)))

    def scaler(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if self.is_enabled():  # near overflow, the sides would skip different steps
            self._init_scale, self._growth_interval = min(self._init_scale, 2.0**16), 2**30

    wrap(torch.amp.GradScaler, "__init__", scaler)
    patch(torch.amp.autocast_mode.autocast, "__init__", autocast)
    patch(torch.Tensor, "to", to)
    for name in ("half", "bfloat16"):
        patch(torch.Tensor, name, halve)
    wrap(torch, "set_default_dtype", lambda original, dtype: original(full(dtype)))
    wrap(nn.parallel.DistributedDataParallel, "__init__", ddp)
    wrap(nn.parallel.DistributedDataParallel, "register_comm_hook", communication_hook)
    wrap(torch.optim.Optimizer, "add_param_group", optimizer_group)
    when_imported("torch.distributed.fsdp", lambda fsdp: wrap(fsdp.MixedPrecisionPolicy, "__init__", sharding_policy))
    wrap(torch, "set_float32_matmul_precision", lambda original, precision: original("highest"))


def _batch_norm(original: Any) -> Any:
    """The reference normalises each rank's rows separately, as the candidate does, and keeps rank 0's statistics."""

    def per_rank(input: Any, running_mean: Any, running_var: Any, weight: Any = None, *a: Any, **k: Any) -> Any:
        training = a[1] if len(a) > 1 else k.get("training", False)
        rows = _rows_to_normalise(weight, running_mean, input.shape[0]) if training else []
        if len(rows) < 2:
            return original(input, running_mean, running_var, weight, *a, **k)
        parts = [original(input[rows[0]], running_mean, running_var, weight, *a, **k)]
        parts += [original(input[rank], None, None, weight, *a, **k) for rank in rows[1:]]
        order = [row for rank in rows for row in rank]
        return torch.cat(parts)[sorted(range(len(order)), key=order.__getitem__)]

    return per_rank


@torch._disable_dynamo
def _rows_to_normalise(weight: Any, running_mean: Any, size: int) -> list[list[int]]:
    this = recorder.current()
    name = models.name_of(weight) or _UNNAMED
    if not this.plan.is_reference:
        this.add_to_fact("batchnorm", name)
        if not this.steps:
            this.add_to_fact("batchnorm_sizes", size)
    elif this.guide.get("merged", 1) > 1 and {name, _UNNAMED} & set(this.guide["batchnorm"]):
        # A trial call, as for finding a layer's shape, has the same size on both sides and is no global batch.
        is_trial = not this.steps and not shards.are_located() and size in this.guide["batchnorm_sizes"]
        return [] if is_trial else shards.split(size)
    return []


def _compile(original: Any, *args: Any, **kwargs: Any) -> Any:
    """A compiled graph can't follow shards that change from step to step."""
    compiled, guide = original(*args, **kwargs), recorder.current().guide
    if guide["batchnorm"] and guide["merged"] > 1:
        _applied("the reference not compiled")
        torch._dynamo.config.disable = True
    return compiled


def _smooth_kinks() -> None:
    """Rounding can push a unit across a kink, which changes its gradient by a jump. Forward values stay as they are."""

    def ramp(x: Any, at: float = 0.0) -> Any:
        return ((x.detach() - at) / _RAMP + 0.5).clamp(0, 1)

    def with_slope(x: Any, y: Any, slope: Any, inplace: bool) -> Any:
        y = y + slope * (x - x.detach()).nan_to_num(0.0)
        return x.copy_(y) if inplace else y

    def relu(inplace: bool) -> Any:
        def replacement(original: Any) -> Any:
            return lambda input: (
                with_slope(input, input.detach().clamp(min=0), ramp(input), inplace)
                if input.requires_grad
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
        patch(owner, "relu", relu(inplace=False))
        patch(owner, "relu_", relu(inplace=True))
    patch(functional, "leaky_relu", leaky_relu)
    patch(functional, "hardtanh", hardtanh)
    patch(functional, "max_pool2d", max_pool)
