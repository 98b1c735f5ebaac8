"""Follows the script from forward pass to backward pass to optimizer, and writes a record per step."""

from __future__ import annotations

import os
import time
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from instep.probe import batch_size, recorder
from instep.probe.hooks import wrap
from instep.probe.torch import draws, fingerprints, group, loaders, models, passes, shards
from instep.probe.torch.tensors import TensorRecord
from instep.records.plan import Plan
from instep.records.trace import NO_LOADER, PLATEAU, Pass, Step

_FLUSH_SECONDS = 1.0
_MOST_BACKWARDS = 1024  # without an optimizer step; after that, none is to be expected


@dataclass
class _Forward:
    module: int
    training_mode: bool
    rows: list[int]
    content: float


@dataclass
class _Pending:
    """What has happened since the last optimizer step."""

    losses: list[torch.Tensor] = field(default_factory=list)
    backwards: int = 0
    samples: int = 0
    model: int = 0  # the id of the first one that was called
    fetched: list[int] = field(default_factory=list)
    inputs: list[list[int]] = field(default_factory=list)
    content: float = 0.0


class Observer:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._recorder = recorder.current()
        self._tensors = TensorRecord(plan) if plan.controls.pinned_weights else None
        self._forwards: list[_Forward] = []
        self._pending = _Pending()
        self._rows_per_backward = 0
        self._optimizers: dict[int, int] = {}
        self._stepped: set[int] = set()  # the optimizers that have had their turn in this step
        self._step = 0
        self._depth = 0
        self._in_backward = False
        self._lr: list[float] = []
        self._scaled = False  # the coming backward pass's loss
        self._loss_scale: Any = None
        self._unwritten: list[tuple[Step, list[torch.Tensor]]] = []
        self._written_at = 0.0
        self._evaluated_rows: list[list[int]] = []
        self._logs_before = 0
        self._recorder.before_end += [self._flush, self._write_evaluation]

    def forward(self, module: nn.Module, inputs: Any) -> None:
        if self._in_backward or loaders.is_fetching():
            return
        if self._recorder.header is None and self._plan.layout == "ranks" and os.getpid() == _FIRST_PID:
            group.declare()
        training = torch.is_grad_enabled()
        if not (training and module.training) and not self._recorder.evaluated:
            self._recorder.evaluated, self._recorder.collectives = True, 0
            self._logs_before = self._recorder.logs
        if not training and not module.training:
            self._recorder.fact("evaluates")
        if self._tensors and not (training and module.training) and len(self._evaluated_rows) < 4096:
            self._evaluated_rows.append(fingerprints.of_rows(inputs)[0])
        if self._tensors:
            self._tensors.forward(module, training)
        elif training:
            _note_differences_by_design(module)
        if training:
            # A call in evaluation mode belongs to the step only if it was the model's last before the backward pass.
            self._forwards = [seen for seen in self._forwards if seen.training_mode or seen.module != id(module)]
            rows, content = fingerprints.of_rows(inputs)
            if rows:
                self._forwards.append(_Forward(id(module), module.training, rows, content))
                shards.locate(len(self._pending.inputs) + len(self._forwards) - 1, rows)
            draws.training_forward(len(rows), dropout=bool(self._tensors and self._tensors.has_dropout))

    def backward(self, original: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if self._in_backward:  # activation checkpointing
            return original(tensors, *args, **kwargs)
        if isinstance(tensors, torch.Tensor) and tensors.numel() == 1:
            self._pending.losses.append(tensors.detach() / self._loss_scale if self._scaled else tensors.detach())
        self._count_batch()
        if self._tensors:
            self._tensors.backward_begins()
        self._in_backward = True
        try:
            return original(tensors, *args, **kwargs)
        finally:
            self._in_backward = False
            if self._tensors:
                self._tensors.backward_ends()
                if self._pending.backwards > _MOST_BACKWARDS:
                    self._recorder.stop_at_budget()

    def _count_batch(self) -> None:
        if self._recorder.header is None:
            group.declare()
        pending = self._pending
        pending.backwards += 1
        if self._forwards:
            self._rows_per_backward = len(self._forwards[0].rows)
        batches = passes.consume(self._rows_per_backward if self._forwards else None)
        pending.samples += batches[0].samples if batches else self._rows_per_backward * (not passes.in_use())
        if self._forwards:
            first = self._forwards[0]
            if not batches and first.module == pending.model and first.rows not in pending.inputs:
                pending.samples += passes.consume_more(len(first.rows))
            pending.model = pending.model or first.module
        if self._watching:
            pending.fetched += [mark for batch in batches for mark in batch.fingerprints]
            pending.inputs += [seen.rows for seen in self._forwards]
            pending.content += sum(source.content for source in batches or self._forwards)
            self._forwards = []
            draws.backward()
        self._write_evaluation()
        self._recorder.evaluated = self._scaled = False

    def scale_loss(self, original: Any, scaler: Any, loss: Any) -> Any:
        scaled = original(scaler, loss)
        if scaler.is_enabled():
            self._scaled, self._loss_scale = True, scaler._scale.clone()
        return scaled

    def step_if_finite(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """A loss scaler skips the step after an overflow; the batch is then no part of the next."""
        pending = self._pending
        result = original(*args, **kwargs)
        if self._pending is pending and pending.backwards:
            self._skip()
        return result

    def zero_gradients(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """So does a script that finds a loss not finite after its backward pass, and moves on."""
        if self._pending.losses and not all(bool(loss.isfinite()) for loss in self._pending.losses):
            self._skip()
        return original(*args, **kwargs)

    def _skip(self) -> None:
        self._pending = _Pending()
        if self._tensors:
            self._tensors.skip_update()

    def before_step(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        self._depth += 1
        if self._depth > 1:  # ZeRO and other wrappers call an inner optimizer
            return None
        if self._step == 0:
            group.declare()
        number = self._optimizers.setdefault(id(optimizer), len(self._optimizers))
        if number in self._stepped:
            self._step += 1
            self._stepped.clear()
        self._stepped.add(number)
        if self._plan.steps is not None and self._step >= self._plan.steps:
            self._recorder.stop_at_budget()
        self._lr = [float(settings["lr"]) for settings in optimizer.param_groups if settings.get("lr") is not None]
        tensors = self._tensors
        if tensors is None:
            return None
        if "unsupported" in self._recorder.facts:
            self._recorder.stop_at_budget()
        closure = kwargs.get("closure") or next(iter(args[1:]), None)
        if not callable(closure):
            tensors.before_update(optimizer, number)
            return None

        def closure_then_record() -> Any:  # Lightning's closure runs the forward and backward passes
            loss = closure()
            tensors.before_update(optimizer, number)
            return loss

        return args[:1], {**kwargs, "closure": closure_then_record}

    def after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        self._depth -= 1
        if self._depth:
            return
        if self._tensors and bool(getattr(optimizer, "found_inf", False)):  # a fused optimizer skips for itself
            self._skip()
            return
        if not self._pending.backwards and len(self._stepped) == 1:  # the gradients came from torch.autograd.grad
            self._count_batch()
        pending, self._pending = self._pending, _Pending()
        step = self._tensors.after_update(self._step) if self._tensors else Step(0, 0.0)
        step.step, step.epoch, step.lr = self._step, self._recorder.epoch, self._lr
        step.samples, step.backwards = pending.samples, pending.backwards
        if self._watching:
            step.fetched, step.inputs, step.content = pending.fetched, pending.inputs, pending.content
            step.noise = draws.step_ends()
            shards.next_record()
        self._recorder.steps = self._step + 1
        if not self._watching:
            models.listen(None)
        step.time = time.perf_counter()
        self._unwritten.append((step, pending.losses))
        if self._tensors or step.time - self._written_at > _FLUSH_SECONDS:
            self._flush()
        wanted = self._recorder.guide.get("samples") if self._recorder.steps == len(self._stepped) == 1 else None
        if wanted and step.samples and abs(step.samples - wanted) >= 1:
            self._recorder.fact("wrong_batch")
            self._recorder.stop_at_budget()  # the batch must be split another way: no use in going on

    @property
    def _watching(self) -> bool:
        return self._plan.controls.pinned_weights or self._recorder.steps < loaders.WATCHED_STEPS

    def _flush(self) -> None:
        """Reading a loss waits for the device, so a full run reads them only now and then."""
        for step, losses in self._unwritten:
            step.loss = sum(float(loss) for loss in losses) if losses else None
        self._recorder.write(*(step for step, _ in self._unwritten))
        self._unwritten, self._written_at = [], time.perf_counter()

    def _write_evaluation(self) -> None:
        """The samples behind the figures that were just logged, for an evaluation that has no loader."""
        if self._evaluated_rows and self._recorder.logs > self._logs_before:
            seen = Pass(loaders.next_pass_number(), NO_LOADER, first_step=self._recorder.steps)
            seen.fingerprints = self._evaluated_rows
            self._recorder.write(seen)
        self._evaluated_rows = []


_FIRST_PID = int(os.environ.setdefault("INSTEP_FIRST_PID", str(os.getpid())))


def _note_differences_by_design(model: nn.Module) -> None:
    this = recorder.current()
    for module in model.modules():
        if module.training and isinstance(module, nn.modules.dropout._DropoutNd) and module.p > 0:
            this.fact("dropout")
        elif module.training and isinstance(module, nn.modules.batchnorm._BatchNorm):
            this.fact("synchronized_batchnorm" if isinstance(module, nn.SyncBatchNorm) else "batchnorm")
        elif module.training and models.keeps_instance_statistics(module):
            this.fact("instancenorm")


def _untraced(method: Any) -> Any:
    """Otherwise the probe would be traced where the script compiles its whole step."""
    return torch._disable_dynamo(lambda *args, **kwargs: method(*args, **kwargs))


def install(plan: Plan) -> None:
    observer = Observer(plan)
    models.listen(observer.forward)
    wrap(torch.autograd, "backward", _untraced(observer.backward))
    register_optimizer_step_pre_hook(_untraced(observer.before_step))
    register_optimizer_step_post_hook(_untraced(observer.after_step))
    wrap(torch.amp.GradScaler, "scale", _untraced(observer.scale_loss))
    wrap(torch.amp.GradScaler, "step", _untraced(observer.step_if_finite))
    if plan.controls.pinned_weights:
        wrap(torch.optim.Optimizer, "zero_grad", _untraced(observer.zero_gradients))

        def decide(original: Any, scheduler: Any, metrics: Any, *args: Any, **kwargs: Any) -> Any:
            recorder.current().log("ReduceLROnPlateau", float(metrics), PLATEAU)
            return original(scheduler, metrics, *args, **kwargs)

        wrap(torch.optim.lr_scheduler.ReduceLROnPlateau, "step", decide)
    if plan.is_reference:

        def make_optimizer(original: Any, *args: Any, **kwargs: Any) -> None:
            batch_size.enlarge()
            original(*args, **kwargs)

        wrap(torch.optim.Optimizer, "__init__", make_optimizer)
