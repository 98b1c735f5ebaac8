"""Writes a record for each step: its time, loss, rates and samples, and what other observers have filled in."""

from __future__ import annotations

import collections
from functools import cached_property

import torch

from instep.library.gpus import used_gpu
from instep.probe.session import Session
from instep.probe.torch.clock import Clock, Moment, on_the_host
from instep.probe.torch.events import Updated
from instep.records.trace import Step

_FLUSH_SECONDS = 1.0


class StepObserver:
    def __init__(self, session: Session) -> None:
        self._session, self._recorder = session, session.recorder
        self._at_once = session.plan.follows_every_step
        self._unwritten: collections.deque[tuple[Step, list[torch.Tensor], Moment]] = collections.deque()
        self._written_at = 0.0
        session.events.on(Updated, self._updated)
        session.before_end.append(lambda: self._flush(waiting=True))

    @cached_property
    def _clock(self) -> Clock:
        return Clock(used_gpu() if self._session.plan.gpu else None)

    def _updated(self, event: Updated) -> None:
        step, inputs = self._recorder.step, event.inputs
        step.step, step.epoch, step.lr = event.step, self._recorder.epoch, event.lr
        step.samples, step.backwards = inputs.samples, inputs.backwards
        if self._session.is_watching():
            step.fetched, step.inputs, step.content = inputs.fetched, inputs.inputs, inputs.content
        losses = inputs.losses
        if self._clock.gpu is not None:  # reading one on the GPU would wait for all that is queued by then
            losses = [on_the_host(loss) if type(loss) is torch.Tensor else loss for loss in losses]
        self._unwritten.append((step, losses, ended := self._clock.now()))
        if self._at_once or ended.on_the_host - self._written_at > _FLUSH_SECONDS:
            self._written_at = ended.on_the_host
            self._flush(waiting=self._at_once)

    def _flush(self, *, waiting: bool) -> None:
        steps = []
        while self._unwritten and (waiting or self._unwritten[0][2].has_come):
            step, losses, ended = self._unwritten.popleft()
            step.time = self._clock.seconds(ended)
            step.loss = sum(float(loss) for loss in losses) if losses else None
            steps.append(step)
        self._recorder.write(*steps)
