"""The process group: who this rank is, which collectives it calls, and set-ups that the probe can't vouch for."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from typing import Any

import torch
import torch.distributed as dist

from instep.probe import batch_size, heartbeat, recorder, seeds
from instep.probe.hooks import when_imported, wrap

_COLLECTIVES = ["all_reduce", "reduce", "all_gather", "all_gather_into_tensor", "all_gather_object", "gather"]
_COLLECTIVES += ["gather_object", "all_gather_single"]
_UNSUPPORTED = [
    ("deepspeed", "", "initialize", "DeepSpeed"),
    ("torch.distributed.tensor.parallel.style", "ColwiseParallel", "__init__", "tensor parallelism"),
    ("torch.distributed.tensor.parallel.style", "RowwiseParallel", "__init__", "tensor parallelism"),
    ("torch.distributed.pipelining.stage", "_PipelineStageBase", "__init__", "pipeline parallelism"),
    ("torch.distributed.fsdp", "FullyShardedDataParallel", "__init__", "FSDP1 (FSDP2's fully_shard is supported)"),
    ("torch.distributed.algorithms.join", "Join", "__enter__", "uneven inputs under Join"),
    ("torch.distributed.algorithms.model_averaging.averagers", "ModelAverager", "__init__", "weight averaging"),
    ("torch.optim", "LBFGS", "__init__", "LBFGS, whose steps depend on each other"),
]

weight_addresses: set[int] = set()


def declare() -> None:
    """Makes this process a rank of the trace."""
    this = recorder.current()
    joined = dist.is_available() and dist.is_initialized()
    if this.is_launcher or (this.header and not joined):
        return
    on_gpu = this.plan.gpu and torch.cuda.is_available()
    if on_gpu:
        this.device_memory = torch.cuda.max_memory_allocated
    this.open(
        rank=dist.get_rank() if joined else int(os.environ.get("RANK", this.rank)),
        world=dist.get_world_size() if joined else int(os.environ.get("WORLD_SIZE", 1)),
        framework="keras" if "keras.src.backend.torch" in sys.modules else "torch",
        device=torch.cuda.get_device_name(0) if on_gpu and torch.cuda.is_initialized() else "gpu" if on_gpu else "cpu",
        backend=str(dist.get_backend()) if joined else "",
    )


def install() -> None:
    for module, owner, name, what in _UNSUPPORTED:
        when_imported(module, functools.partial(_flag, owner, name, what))
    if dist.is_available():
        wrap(dist, "init_process_group", _join)
        wrap(dist, "destroy_process_group", _leave)
        if recorder.current().plan.controls.pinned_weights:
            for name in _COLLECTIVES:
                wrap(dist, name, _count)


def _flag(owner: str, name: str, what: str, module: Any) -> None:
    def flagged(original: Any, *args: Any, **kwargs: Any) -> Any:
        recorder.current().add_to_fact("unsupported", what)
        return original(*args, **kwargs)

    wrap(getattr(module, owner, None) if owner else module, name, flagged)


def _join(original: Any, *args: Any, **kwargs: Any) -> Any:
    this = recorder.current()
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    rank = given.get("rank", -1)
    world = given.get("world_size", -1)
    if world is not None and world > 0 and world != this.plan.ranks and _bound_to_the_plan():
        sys.exit(
            f"instep: the script asks for a process group of {world} ranks, whatever it is told; this side has "
            f"{this.plan.ranks}. Read WORLD_SIZE, or pass the script's own option for it (for the reference: "
            "--reference-args, or `reference: {args: [...]}` in a suite)."
        )
    if port := os.environ.get("INSTEP_PORT"):
        # A port written into the script would clash with the other side's, and with other runs.
        os.environ["MASTER_PORT"] = port
        method = given.get("init_method") or ""
        if method.startswith(("tcp://", "file://")) and "?" not in method:
            given["init_method"] = f"tcp://{os.environ['INSTEP_HOST']}:{port}"
        os.environ["MASTER_ADDR"] = os.environ["INSTEP_HOST"]
    if rank is not None and rank >= 0:
        seeds.become_rank(rank)
    result = original(**given)
    declare()
    batch_size.enlarge()
    return result


def _bound_to_the_plan() -> bool:
    plan = recorder.current().plan
    return plan.force_ranks or (plan.layout == "ranks" and "RANK" in os.environ)


def _leave(original: Any, *args: Any, **kwargs: Any) -> Any:
    recorder.current().last_line = heartbeat.position(sys._getframe())
    return original(*args, **kwargs)


def _count(original: Any, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling():
        this = recorder.current()
        this.collectives += 1
        first = args[0] if args else None
        if isinstance(first, torch.Tensor) and original.__name__ == "all_reduce" and type(first.data) is torch.Tensor:  # noqa: SIM102
            if first.layout == torch.strided and first.data_ptr() in weight_addresses:
                this.add_to_fact("unsupported", "weight averaging")
    return original(*args, **kwargs)
