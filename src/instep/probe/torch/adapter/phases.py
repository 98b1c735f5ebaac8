"""Tells which part of its step a rank is in, for the speed gate to say where the time went."""

from __future__ import annotations

import functools
import threading
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import dataloader

from instep.probe.events import KerasTakesOver
from instep.probe.hooks import when_imported, wrap
from instep.probe.session import Session
from instep.probe.torch.adapter.calls import COLLECTIVES, NEWER_COLLECTIVES
from instep.probe.torch.events import Backward, BackwardEnded, Forward, OptimizerCalled, PhaseBegins, StepEnded
from instep.probe.torch.fingerprints import tensors_in
from instep.records.trace import Phase

_OTHER_WAITS = ["barrier", "broadcast", "broadcast_object_list", "scatter", "send", "recv", "_broadcast_coalesced"]


class Phases:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._phase = Phase.BETWEEN_STEPS
        self._is_held = False  # within a call that is all of one phase
        self._hook: Any = None
        session.events.on(Forward, self._forward)
        session.events.on(Backward, self._backward)
        session.events.on(BackwardEnded, self._backward_ended)
        session.events.on(OptimizerCalled, lambda _: self._begin(Phase.OPTIMIZER))
        session.events.on(StepEnded, lambda _: self._begin(Phase.BETWEEN_STEPS))
        session.events.on(KerasTakesOver, lambda _: setattr(self, "_is_held", True))
        wrap(dataloader._BaseDataLoaderIter, "__next__", self._load)
        wrap(torch.autograd, "grad", functools.partial(self._within, Phase.BACKWARD))
        if dist.is_available():
            communicate = functools.partial(self._within, Phase.COMMUNICATION)
            for name in (*COLLECTIVES, *NEWER_COLLECTIVES, *_OTHER_WAITS):
                wrap(dist, name, communicate, optional=True)
            wrap(dist.Work, "wait", communicate, optional=True)

    def _begin(self, phase: Phase) -> None:
        if phase != self._phase and not self._is_held:
            self._phase = phase
            self._session.events.send(PhaseBegins(phase))

    def _within(self, phase: Phase, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or self._is_held or not _holds_up_the_script():
            return original(*args, **kwargs)
        before = self._phase
        self._begin(phase)
        self._is_held = True
        try:
            return original(*args, **kwargs)
        finally:
            self._is_held = False
            self._begin(before)

    def _load(self, original: Any, iterator: Any) -> Any:
        """What the script does to a batch before its model gets it counts too."""
        if not torch.compiler.is_compiling() and _holds_up_the_script():
            self._begin(Phase.DATA)
        return self._within(Phase.DATA, original, iterator)

    def _forward(self, event: Forward) -> None:
        """That event ends with the first steps, as it costs too much. The model's class then tells of its calls."""
        self._begin(Phase.FORWARD)
        if "_call_impl" in vars(kind := type(event.module)):
            return

        def call(module: Any, *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling() and self._phase != Phase.BACKWARD and _holds_up_the_script():
                self._begin(Phase.FORWARD)
            return super(kind, module)._call_impl(*args, **kwargs)  # type: ignore[misc]

        when_imported("torch._dynamo", lambda dynamo: dynamo.eval_frame.skip_code(call.__code__))
        kind._call_impl = call

    def _backward(self, event: Backward) -> None:
        """DDP and FSDP wait for their reductions in callbacks at the pass's end. One queued at its start runs first."""
        self._begin(Phase.BACKWARD)
        root = next((loss.grad_fn for loss in tensors_in(event.loss) if loss.grad_fn), None)
        if root and self._session.recorder.world > 1 and not _compiles_autograd():
            computed = functools.partial(self._begin, Phase.COMMUNICATION)
            self._hook = root.register_prehook(
                lambda _: torch.autograd.Variable._execution_engine.queue_callback(computed)
            )

    def _backward_ended(self, _: BackwardEnded) -> None:
        if self._hook:
            self._hook.remove()
            self._hook = None
        self._begin(Phase.OPTIMIZER)


def _holds_up_the_script() -> bool:
    """Not so a thread that prefetches or saves, or a loader's worker."""
    is_main = threading.current_thread() is threading.main_thread() and torch.utils.data.get_worker_info() is None
    return is_main or torch._C._current_graph_task_id() != -1


def _compiles_autograd() -> bool:
    """It would trace the hook."""
    return bool(torch._dynamo.compiled_autograd.compiled_autograd_enabled)
