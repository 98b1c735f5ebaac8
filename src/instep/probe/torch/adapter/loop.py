"""Follows the script from forward pass to backward pass to optimizer, and works out what belongs to each step."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from instep.probe.events import KerasTakesOver
from instep.probe.hooks import wrap
from instep.probe.session import Session
from instep.probe.torch.adapter.fetching import Fetching
from instep.probe.torch.adapter.forward import ForwardHook
from instep.probe.torch.adapter.group import Group
from instep.probe.torch.adapter.passes import Passes
from instep.probe.torch.compilers import untraced
from instep.probe.torch.events import (
    Backward,
    BackwardEnded,
    BatchTrained,
    EvaluationBegins,
    Forward,
    NestedBackward,
    OptimizerCalled,
    StepEnded,
    StepInputs,
    Stepped,
    TrialsEnded,
    Update,
    Updated,
    UpdateSkipped,
)
from instep.probe.torch.fingerprints import tensors_in
from instep.probe.turns import Turns
from instep.records.trace import Step

_MOST_BACKWARDS = 1024  # without an optimizer step; after that, none is to be expected


@dataclass
class _Call:
    """A forward pass that waits for its backward pass."""

    module: int
    training_mode: bool
    rows: list[int]
    content: float


class Loop:
    def __init__(self, session: Session, group: Group, fetching: Fetching, passes: Passes) -> None:
        self._session, self._group, self._fetching, self._passes = session, group, fetching, passes
        self._plan, self._recorder, self._send = session.plan, session.recorder, session.events.send
        self._first_process = int(os.environ.setdefault("INSTEP_FIRST_PID", str(os.getpid())))
        self._sees_updates = session.events.is_heard(Update)  # which may wait for the device
        self._calls: list[_Call] = []
        self._pending = StepInputs()
        self._rows_per_backward = 0
        self._optimizers: dict[int, int] = {}
        self._turns = Turns()
        self._depth = 0
        self._number = 0  # of the optimizer whose turn it is
        self._portions: int | None = None  # so far, within `one_step`
        self._in_backward = False
        self._aside = False
        self._lr: list[float] = []
        self._scaled = False  # the coming backward pass's loss
        self._loss_scale: Any = None
        self._hook = ForwardHook(self._forward)
        wrap(torch.autograd, "backward", untraced(self._backward))
        register_optimizer_step_pre_hook(untraced(self._before_step))
        register_optimizer_step_post_hook(untraced(self._after_step))
        wrap(torch.amp.GradScaler, "scale", untraced(self._scale_loss))
        wrap(torch.amp.GradScaler, "step", untraced(self._step_if_finite))
        if self._sees_updates:
            wrap(torch.optim.Optimizer, "zero_grad", untraced(self._zero_gradients))
        session.events.on(KerasTakesOver, self._stand_aside)
        session.events.on(TrialsEnded, lambda _: self._calls.clear())

    def _stand_aside(self, _: KerasTakesOver) -> None:
        self._aside = True
        self._hook.remove()

    def _forward(self, module: nn.Module, inputs: Any) -> None:
        # Activation checkpointing repeats calls, also within `torch.autograd.grad`.
        if self._in_backward or self._fetching.active or torch._C._current_graph_task_id() != -1:
            return
        recorder = self._recorder
        if recorder.header is None and self._plan.layout == "ranks" and os.getpid() == self._first_process:
            self._group.declare()
        forward = Forward(module, inputs, torch.is_grad_enabled())
        if forward.is_evaluation and not recorder.evaluated:
            recorder.evaluated = True
            self._send(EvaluationBegins())
        if forward.is_evaluation:
            self._passes.evaluate()
        if forward.with_gradients:
            # A call in evaluation mode belongs to the step only if it was the model's last before the backward pass.
            self._calls = [seen for seen in self._calls if seen.training_mode or seen.module != id(module)]
            is_a_later_stage = self._session.facts.pipelined and any(t.requires_grad for t in tensors_in(inputs))
            if forward.samples.marks and not is_a_later_stage:
                forward.place = len(self._pending.inputs) + len(self._calls)
                self._calls.append(_Call(id(module), module.training, *forward.samples))
        self._send(forward)

    def _backward(self, original: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if self._in_backward:  # activation checkpointing makes a backward pass within one
            self._send(NestedBackward())
        if self._aside or self._in_backward:
            return original(tensors, *args, **kwargs)
        if len(losses := list(tensors_in(tensors))) == 1 and losses[0].numel() == 1:
            loss = losses[0].detach()
            self._pending.losses.append(loss / self._loss_scale if self._scaled else loss)
        self._count_batch()
        self._send(Backward(tensors))
        self._in_backward = True
        try:
            return original(tensors, *args, **kwargs)
        finally:
            self._in_backward = False
            self._send(BackwardEnded())
            if self._pending.backwards > _MOST_BACKWARDS and self._plan.controls.pinned_weights:
                self._session.stop_at_budget()

    def _count_batch(self) -> None:
        if self._recorder.header is None:
            self._group.declare()
        pending, passes, calls = self._pending, self._passes, self._calls
        pending.backwards += 1
        if self._session.facts.pipelined:  # micro-batches go forward and backward in any order
            self._rows_per_backward = sum(len(call.rows) for call in calls if call.module == calls[0].module)
        elif calls:
            self._rows_per_backward = len(calls[0].rows)
        batches = passes.consume(self._rows_per_backward if calls else None)
        pending.samples += batches[0].samples if batches else self._rows_per_backward * (not passes.in_use())
        if calls:
            first = calls[0]
            if not batches and first.module == pending.model and first.rows not in pending.inputs:
                pending.samples += passes.consume_more(self._rows_per_backward)
            pending.model = pending.model or first.module
        if self._session.is_fingerprinting():
            pending.fetched += [mark for batch in batches for mark in batch.fingerprints]
            pending.inputs += [seen.rows for seen in calls]
            pending.content += sum(source.content for source in batches or calls)
            self._calls = []
        self._send(BatchTrained())
        self._recorder.evaluated = self._scaled = False

    def _scale_loss(self, original: Any, scaler: Any, loss: Any) -> Any:
        scaled = original(scaler, loss)
        if scaler.is_enabled():
            self._scaled, self._loss_scale = True, scaler._scale.clone()
        return scaled

    def _step_if_finite(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """A loss scaler skips the step after an overflow; the batch is then no part of the next."""
        pending = self._pending
        result = original(*args, **kwargs)
        if self._pending is pending and pending.backwards:
            self._skip()
        return result

    def _zero_gradients(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """So does a script that finds a loss not finite after its backward pass, and moves on."""
        if self._pending.losses and not all(bool(loss.isfinite()) for loss in self._pending.losses):
            self._skip()
        return original(*args, **kwargs)

    def _skip(self) -> None:
        self._pending = StepInputs()
        self._send(UpdateSkipped())

    @contextlib.contextmanager
    def one_step(self, optimizer: Any) -> Iterator[None]:
        """For an engine that calls its optimizer on one portion of the weights after another, or not at all."""
        self._portions, self._lr = 0, _rates(optimizer)
        yield
        portions, self._portions = self._portions, None
        if portions:
            self._end_turn()
        else:
            self._skip()

    def _take_turn(self, optimizer: Any) -> None:
        if self._turns.step == 0:
            self._group.declare()
        self._number = self._optimizers.setdefault(id(optimizer), len(self._optimizers))
        step = self._turns.take(self._number)
        is_over = self._plan.steps is not None and step >= self._plan.steps
        if is_over or (self._session.facts.unsupported and self._plan.controls.pinned_weights):
            self._session.stop_at_budget()

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        self._depth += 1
        if self._depth > 1:  # ZeRO and other wrappers call an inner optimizer
            return None
        self._send(OptimizerCalled())
        if not self._portions:
            self._take_turn(optimizer)
        if self._portions is None:
            self._lr = _rates(optimizer)
        if not self._sees_updates:
            return None
        number = self._number
        closure = kwargs.get("closure") or next(iter(args[1:]), None)
        if not callable(closure):
            self._send(Update(optimizer, number))
            return None

        def closure_then_update() -> Any:  # Lightning's closure runs the forward and backward passes
            loss = closure()
            self._send(Update(optimizer, number))
            return loss

        return args[:1], {**kwargs, "closure": closure_then_update}

    def _after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        self._depth -= 1
        if self._depth:
            return
        if self._sees_updates and bool(getattr(optimizer, "found_inf", False)):  # a fused optimizer skips for itself
            self._skip()
            return
        self._send(Stepped(self._turns.step))
        if self._portions is None:
            self._end_turn()
        else:
            self._portions += 1

    def _end_turn(self) -> None:
        if not self._pending.backwards and self._turns.is_first:  # the gradients came from torch.autograd.grad
            self._count_batch()
        recorder, inputs, self._pending = self._recorder, self._pending, StepInputs()
        self._send(Updated(self._turns.step, self._lr, inputs))
        record, recorder.step, recorder.steps = recorder.step, Step(0, 0.0), self._turns.step + 1
        if not self._session.is_fingerprinting():
            self._hook.remove()
        self._send(StepEnded(record, self._turns.is_first))


def _rates(optimizer: Any) -> list[float]:
    return [float(settings["lr"]) for settings in optimizer.param_groups if settings.get("lr") is not None]
