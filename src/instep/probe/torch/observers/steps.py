"""Writes a record for each step: its time, loss, rates and samples, and what other observers have filled in."""

from __future__ import annotations

import time

import torch

from instep.probe.session import Session
from instep.probe.torch.events import Updated
from instep.records.trace import Step

_FLUSH_SECONDS = 1.0


class StepObserver:
    def __init__(self, session: Session) -> None:
        self._session, self._recorder = session, session.recorder
        self._at_once = session.plan.follows_every_step
        self._unwritten: list[tuple[Step, list[torch.Tensor]]] = []
        self._written_at = 0.0
        session.events.on(Updated, self._updated)
        session.before_end.append(self._flush)

    def _updated(self, event: Updated) -> None:
        step, inputs = self._recorder.step, event.inputs
        step.step, step.epoch, step.lr = event.step, self._recorder.epoch, event.lr
        step.samples, step.backwards = inputs.samples, inputs.backwards
        if self._session.is_watching():
            step.fetched, step.inputs, step.content = inputs.fetched, inputs.inputs, inputs.content
        step.time = time.perf_counter()
        self._unwritten.append((step, inputs.losses))
        if self._at_once or step.time - self._written_at > _FLUSH_SECONDS:
            self._flush()

    def _flush(self) -> None:
        """Reading a loss waits for the device, so a full run reads them only now and then."""
        for step, losses in self._unwritten:
            step.loss = sum(float(loss) for loss in losses) if losses else None
        self._recorder.write(*(step for step, _ in self._unwritten))
        self._unwritten, self._written_at = [], time.perf_counter()
