"""Counts each optimizer's steps, and now and then writes down what one of them finds."""

from __future__ import annotations

import collections
import os
import socket
import time
import weakref
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils import data

from instep.probe.hooks import when_imported, wrap
from instep.probe.torch import fingerprints
from instep.probe.torch.watch.summaries import summaries
from instep.probe.torch.watch.wrappers import Held, Wrappers
from instep.probe.watch import Fuse
from instep.records.looks import Look, Orders, Seen, Shuffle, Summary

_NAMES_A_JOB = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "SLURM_JOB_ID")
_LEAST_LOSS_SCALE = 2**-24  # a scale below that has shrunk for a NaN, and for no overflow
_LET_COPIES_PART = {
    "torch.distributed.algorithms.model_averaging.averagers": "ModelAverager",
    "torch.distributed.algorithms.join": "Join",
    "accelerate.local_sgd": "LocalSGD",
}


@dataclass
class _Stepper:
    series: str = ""
    steps: int = 0
    is_stepping: bool = False  # a subclass that calls its parent's `step` sets the hooks off twice
    found: list[tuple[Held, Summary | None]] | None = None  # by the look under way


class Looker:
    def __init__(self, orders: Orders, fuse: Fuse) -> None:
        self._orders, self._fuse, self._wrappers = orders, fuse, Wrappers()
        self._steppers: weakref.WeakKeyDictionary[Any, _Stepper] = weakref.WeakKeyDictionary()
        self._series: collections.Counter[int] = collections.Counter()
        self._in_an_engine = False
        self._wants_a_batch = True
        self._batch: int | None = None
        self._loss: Any = None
        self._shuffles: dict[int, Shuffle] = {}
        self._parts_by_design = ""
        self._scaler_updates = 0
        self._engine_begins, self._engine_ends = fuse.guarding(self._begin), fuse.guarding(self._end)
        register_optimizer_step_pre_hook(self._outside_compilers(self._before_step))
        register_optimizer_step_post_hook(self._outside_compilers(self._after_step))
        for name in ("__init__", "__setstate__"):
            self._after(nn.Module, name, lambda _, module, *__: self._wrappers.track(module))
        self._after(torch.autograd, "backward", self._note_loss)
        self._after(data.dataloader._BaseDataLoaderIter, "__next__", self._note_batch)
        self._after(data.DistributedSampler, "__iter__", self._note_shuffle)
        self._after(torch.amp.GradScaler, "step", self._note_loss_scale)
        self._after(dist, "init_process_group", lambda *_: self._announce())
        for module, name in _LET_COPIES_PART.items():
            self._mind(module, name)
        when_imported("deepspeed.runtime.engine", fuse.guarding(self._follow_deepspeed))

    def _outside_compilers(self, work: Callable[..., object]) -> Callable[..., None]:
        """A compiler sees nothing to trace, so the job's graphs stay as they are."""
        guarded = self._fuse.guarding(work)

        def unless_traced(*args: Any) -> None:
            if not torch.compiler.is_compiling():
                guarded(*args)

        return unless_traced

    def _after(self, owner: Any, name: str, work: Callable[..., object]) -> None:
        """`work` gets the call's result and its positional arguments."""
        see = self._outside_compilers(work)

        def call(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            see(result, *args)
            return result

        wrap(owner, name, call, optional=True)

    def _mind(self, module: str, name: str) -> None:
        def patch(found: Any) -> None:
            if hasattr(found, name):
                self._after(getattr(found, name), "__init__", note)

        def note(_: None, made: Any, *__: Any) -> None:
            self._parts_by_design = (
                name if getattr(made, "enabled", getattr(made, "_enable", True)) else self._parts_by_design
            )

        when_imported(module, self._fuse.guarding(patch))

    def _follow_deepspeed(self, module: Any) -> None:
        """Its optimizer is called for one flat portion after another, while the model's weights are half updated."""

        def step(original: Any, engine: Any, /, *args: Any, **kwargs: Any) -> Any:
            self._engine_begins(engine, engine.module.parameters)
            self._in_an_engine = True
            try:
                result = original(engine, *args, **kwargs)
            finally:
                self._in_an_engine = False
            self._engine_ends(engine, engine.optimizer)
            return result

        wrap(module.DeepSpeedEngine, "_take_model_step", step, optional=True)

    def _before_step(self, optimizer: Any, *_: Any) -> None:
        if not self._in_an_engine:
            self._begin(optimizer, lambda: (tensor for group in optimizer.param_groups for tensor in group["params"]))

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        if not self._in_an_engine:
            self._end(optimizer, optimizer)

    def _begin(self, owner: Any, weights: Callable[[], Any]) -> None:
        """Weights are read before the step, as a job may share them out after it."""
        stepper = self._steppers.get(owner) or self._steppers.setdefault(owner, _Stepper())
        if stepper.is_stepping:
            return
        stepper.is_stepping = True
        if self._orders.is_due(stepper.steps) and not _is_capturing():
            held = self._wrappers.describe(tensor for tensor in weights() if tensor.requires_grad)
            stepper.found = list(zip(held, summaries([each.tensor for each in held]), strict=True))

    def _end(self, owner: Any, optimizer: Any) -> None:
        """Gradients are read after it, as its closure may compute them."""
        stepper = self._steppers.get(owner)
        if not (stepper and stepper.is_stepping):
            return
        found, stepper.found, stepper.is_stepping = stepper.found, None, False
        if found is not None:
            stepper.series = stepper.series or self._new_series([held.name for held, _ in found])
            self._write(stepper, found, optimizer)
        stepper.steps += 1
        if self._orders.is_due(stepper.steps):
            self._wants_a_batch = True

    def _new_series(self, names: list[str]) -> str:
        mark = zlib.crc32(repr(names).encode())
        self._series[mark] += 1
        return f"{mark:08x}.{self._series[mark]}"

    def _write(self, stepper: _Stepper, found: list[tuple[Held, Summary | None]], optimizer: Any) -> None:
        gradients = summaries([held.tensor.grad if held.tensor.is_leaf else None for held, _ in found])
        replicas = {held.replicas for held, _ in found}
        job, rank, world = self._announce()
        Look(
            series=stepper.series,
            step=stepper.steps,
            rank=rank,
            world=world,
            time=time.time(),
            rates=[float(group["lr"]) for group in optimizer.param_groups if group.get("lr") is not None],
            tensors={
                held.name: Seen(values, gradient, held.copies)
                for (held, values), gradient in zip(found, gradients, strict=True)
                if values
            },
            replicas=replicas.pop() if len(replicas) == 1 else 0,
            batch=self._batch,
            loss=None if self._loss is None else float(self._loss),
            shuffles=list(self._shuffles.values()),
            parts_by_design=self._parts_by_design,
        ).write(self._orders.looks_of(job))
        self._batch = self._loss = None

    def _announce(self) -> tuple[str, int, int]:
        """The job's name is the same on all its nodes, and no other job that runs at the same time has it."""
        is_joined = dist.is_available() and dist.is_initialized()
        rank, world = (dist.get_rank(), dist.get_world_size()) if is_joined else (0, 1)
        parts: list[object] = [world, *map(os.environ.get, _NAMES_A_JOB)]
        master = os.environ.get("MASTER_ADDR", "")
        if world == 1:
            parts += [socket.gethostname(), os.getpid()]
        elif not master:
            parts.append(self._orders.own)
        elif master in ("localhost", "::1") or master.startswith("127."):
            parts.append(socket.gethostname())
        job = f"{zlib.crc32(repr(parts).encode()):08x}"
        self._orders.announce(job, rank)
        return job, rank, world

    def _note_batch(self, batch: Any, _: Any) -> None:
        if self._wants_a_batch and not _is_capturing():
            marks = fingerprints.of_rows(batch).marks
            self._batch = zlib.crc32(repr(sorted(marks)).encode()) if marks else None

    def _note_loss(self, _: None, loss: Any = None, *__: Any) -> None:
        if self._wants_a_batch:
            self._wants_a_batch = False
            self._loss = loss.detach().clone() if type(loss) is torch.Tensor and loss.numel() == 1 else None

    def _note_shuffle(self, _: Any, sampler: Any) -> None:
        if dist.is_available() and dist.is_initialized() and sampler.num_replicas == dist.get_world_size():
            seed = int(sampler.seed + sampler.epoch) if sampler.shuffle else None
            number = last.number + 1 if (last := self._shuffles.get(sampler.total_size)) else 0
            self._shuffles[sampler.total_size] = Shuffle(sampler.total_size, number, int(sampler.rank), seed)

    def _note_loss_scale(self, _: Any, scaler: Any, *__: Any) -> None:
        step, self._scaler_updates = self._scaler_updates, self._scaler_updates + 1
        if self._orders.is_due(step) and not _is_capturing() and scaler.get_scale() < _LEAST_LOSS_SCALE:
            job, rank, world = self._announce()
            look = Look(series="scaler", step=step, rank=rank, world=world, time=time.time(), skips_every_step=True)
            look.write(self._orders.looks_of(job))


def _is_capturing() -> bool:
    """A CUDA graph can't wait for the device."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
