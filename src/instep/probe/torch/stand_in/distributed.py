"""Process groups, DDP, device meshes and SyncBatchNorm on gloo."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from instep.probe.sandbox import redirect
from instep.probe.torch.stand_in.cuda import answer
from instep.probe.torch.stand_in.devices import note, on_cpu, substitute, wrap
from instep.records.facts import Applied

_all_reduce = getattr(dist, "all_reduce", None)  # as it is before the probe counts the script's collectives
_asked_for_gloo: list[bool] = []  # for each group that the script has made


def _on_gloo(original: Any, *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    _asked_for_gloo.append(str(given.get("backend")).lower() == "gloo")
    if "nccl" in str(given.get("backend")).lower():
        note(Applied.GLOO_FOR_NCCL)
        given.pop("pg_options", None)
        given["backend"] = "gloo"
    elif not given.get("backend") and not dist.is_initialized():
        given["backend"] = "gloo"  # a CUDA build would choose NCCL
    given.pop("device_id", None)
    return original(**given)


def _barrier(original: Any, group: Any = None, async_op: bool = False, device_ids: Any = None, **kwargs: Any) -> Any:
    return original(group, async_op, **kwargs)


def _flat(original: Any, *args: Any, **kwargs: Any) -> Any:
    """NCCL takes the ranks' parts stacked or joined, and gloo only joined."""
    if len(args) > 1 and args[0].dim() != args[1].dim() and not torch.compiler.is_compiling():
        args = (args[0].view(-1), args[1].reshape(-1), *args[2:])
    return original(*args, **kwargs)


def _premultiplied(position: int, original: Any, *args: Any, **kwargs: Any) -> Any:
    """gloo lacks the sum that multiplies its input first, by which FSDP2 sets its own divisor."""
    op = kwargs.get("op")
    if torch.compiler.is_compiling() or op is None or op != dist.ReduceOp.PREMUL_SUM:
        return original(*args, **kwargs)
    return _scaled_sum(position, op.__getstate__()[1], original, inspect.signature(original).bind(*args, **kwargs))


def _averaged(position: int, original: Any, *args: Any, **kwargs: Any) -> Any:
    """An older gloo refuses to average, or silently sums. That is the script's affair only if it has asked for gloo."""
    op = redirect.argument(args, kwargs, position + 1, "op")
    if torch.compiler.is_compiling() or op is None or op != dist.ReduceOp.AVG or _asked_for_gloo[:1] == [True]:
        return original(*args, **kwargs)
    call = inspect.signature(original).bind(*args, **kwargs)
    return _scaled_sum(position, 1 / dist.get_world_size(call.arguments.get("group")), original, call)


def _scaled_sum(position: int, factor: Any, original: Any, call: inspect.BoundArguments) -> Any:
    """The input at that position is the output too, if it is the first."""
    name, tensor = list(call.arguments.items())[position]
    scaled = tensor * factor if position else tensor.mul_(factor)
    return original(**{**call.arguments, name: scaled, "op": dist.ReduceOp.SUM})


class _Done:
    """The handle of a collective that has ended."""

    def __init__(self, result: Any) -> None:
        self._future = torch.futures.Future()
        self._future.set_result([result])

    def wait(self, timeout: Any = None) -> bool:
        return True

    is_completed = wait

    def get_future(self) -> Any:
        return self._future


def _with_a_future(original: Any, *args: Any, **kwargs: Any) -> Any:
    """gloo's reduce-scatter has none."""
    if not kwargs.get("async_op") or torch.compiler.is_compiling():
        return original(*args, **kwargs)
    original(*args, **{**kwargs, "async_op": False})
    return _Done(args[0] if args else kwargs["output"])


def _ddp(
    original: Any, wrapper: Any, module: Any, device_ids: Any = None, output_device: Any = None, *a: Any, **k: Any
) -> None:
    if device_ids:
        note()
    original(wrapper, module, None, None, *a, **k)


def _fsdp1(original: Any, *args: Any, **kwargs: Any) -> None:
    """It runs on the CPU only if it is told to."""
    if kwargs.get("device_id") != torch.device("cpu"):
        note()
    original(*args, **{**kwargs, "device_id": torch.device("cpu")})


class _SumOverRanks(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, own: Any, group: Any) -> Any:
        context.group = group
        total = own.clone(memory_format=torch.contiguous_format)
        assert _all_reduce
        _all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        return _SumOverRanks.apply(gradient, context.group), None


@torch._disable_dynamo
def _synchronised(layer: Any, input: Any) -> Any:
    layer._check_input_dim(input)
    note(Applied.SYNC_BATCHNORM_ON_GLOO)
    x = input.to(torch.promote_types(input.dtype, torch.float32))
    axes, per_channel = [0, *range(2, x.dim())], [1, -1] + [1] * (x.dim() - 2)
    own_count = x.new_full((1,), x.numel() // x.shape[1])
    totals = _SumOverRanks.apply(torch.cat([x.sum(axes), own_count]), layer.process_group)
    count = totals[-1].detach()
    mean = totals[:-1] / count
    centred = x - mean.view(per_channel)  # a second pass, as a sum of squares would lose digits
    variance = _SumOverRanks.apply(centred.square().sum(axes), layer.process_group) / count
    if layer.track_running_stats:
        with torch.no_grad():
            layer.num_batches_tracked += 1
            weight = 1 / layer.num_batches_tracked.item() if layer.momentum is None else layer.momentum
            layer.running_mean.lerp_(mean.to(layer.running_mean), weight)
            layer.running_var.lerp_((variance * count / (count - 1)).to(layer.running_var), weight)
    y = centred * (variance + layer.eps).rsqrt().view(per_channel)
    y = y if layer.weight is None else y * layer.weight.view(per_channel)
    y = y if layer.bias is None else y + layer.bias.view(per_channel)
    return y.to(input.dtype)


def _sync_batch_norm(original: Any) -> Any:
    def forward(layer: Any, input: Any) -> Any:
        if not (layer.training and dist.is_initialized()):
            return original(layer, input)
        if dist.get_world_size(layer.process_group) == 1:  # torch refuses a CPU tensor before it looks at that
            return nn.modules.batchnorm._BatchNorm.forward(layer, input)
        return _synchronised(layer, input)

    return forward


def _attention(original: Any) -> Any:
    """DTensor has no rule for the CPU's kernel. Samples and heads attend each by themselves."""

    def on_local_parts(query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        placements = getattr(query, "placements", None)
        is_by_head = placements and all(one.is_replicate() or one.is_shard(0) or one.is_shard(1) for one in placements)
        if not (is_by_head and query.dim() == 4 and placements == key.placements == value.placements):
            return original(query, key, value, *args, **kwargs)
        local = original(query.to_local(), key.to_local(), value.to_local(), *args, **kwargs)
        return type(query).from_local(local, query.device_mesh, placements)

    return on_local_parts


def install() -> None:
    for owner in (dist, dist.distributed_c10d):
        for name in ("init_process_group", "new_group"):
            wrap(owner, name, _on_gloo)
    wrap(dist, "barrier", _barrier)
    for name in ("all_gather_into_tensor", "all_gather_single", "reduce_scatter_tensor", "reduce_scatter_single"):
        wrap(dist, name, _flat)
    for name in ("reduce_scatter_tensor", "reduce_scatter_single"):
        wrap(dist, name, functools.partial(_premultiplied, 1))
        wrap(dist, name, _with_a_future)
    wrap(dist, "all_reduce", functools.partial(_premultiplied, 0))
    if torch.__version__ < "2.13":
        wrap(dist, "all_reduce", functools.partial(_averaged, 0))
        wrap(dist, "reduce_scatter_tensor", functools.partial(_averaged, 1))
    answer(dist, "is_nccl_available", lambda: True)
    wrap(nn.parallel.DistributedDataParallel, "__init__", _ddp)
    nn.parallel.DistributedDataParallel._passing_sync_batchnorm_handle = lambda *_: None  # all it does is refuse
    substitute(nn.functional, "scaled_dot_product_attention", _attention)
    substitute(nn.SyncBatchNorm, "forward", _sync_batch_norm)
    on_the_cpu = redirect.replacing(1, "device_type", lambda device, *_: on_cpu(device))
    redirect.patch("torch.distributed.device_mesh:DeviceMesh.__init__", on_the_cpu)
    redirect.patch("torch.distributed.fsdp:FullyShardedDataParallel.__init__", _fsdp1)
