"""Writes a record for each step: its time, loss, rates and samples, and what other observers have filled in."""

from __future__ import annotations

import collections
from functools import cached_property
from typing import NamedTuple

import torch

from instep.library.gpus import used_gpu
from instep.probe.session import Session
from instep.probe.shifts import ShiftWork
from instep.probe.stopwatch import Stopwatch
from instep.probe.torch.clock import Clock, Moment, on_the_host
from instep.probe.torch.events import PhaseBegins, StepEnded, Updated
from instep.records.trace import Phase, Step

_FLUSH_SECONDS = 1.0
_MOST_PHASES = 4096


class _Unwritten(NamedTuple):
    step: Step
    losses: list[torch.Tensor]
    phases: list[tuple[Phase, Moment]]
    ended: Moment


class StepObserver:
    def __init__(self, session: Session) -> None:
        self._session, self._recorder = session, session.recorder
        self._at_once = session.plan.follows_every_step
        self._unwritten: collections.deque[_Unwritten] = collections.deque()
        self._written_at = 0.0
        self._phases: list[tuple[Phase, Moment]] = []
        self._stopwatch = Stopwatch(between_steps=Phase.BETWEEN_STEPS)
        self._shift_work = ShiftWork(session, session.plan.shifts) if session.plan.shifts else None
        session.events.on(PhaseBegins, self._phase_begins)
        session.events.on(Updated, self._updated)
        if self._shift_work:
            session.events.on(StepEnded, self._rest_if_due)
        session.before_end.append(lambda: self._flush(waiting=True))

    @cached_property
    def _clock(self) -> Clock:
        return Clock(used_gpu() if self._session.plan.gpu else None)

    def _phase_begins(self, event: PhaseBegins) -> None:
        # The first step has no start, and its script may not have chosen its GPU. An evaluation may have no end.
        if self._recorder.steps and len(self._phases) < _MOST_PHASES:
            self._phases.append((event.phase, self._clock.now(ends_a_step=False)))

    def _rest_if_due(self, event: StepEnded) -> None:
        if self._shift_work and self._shift_work.is_over(event.record.step):
            self._flush(waiting=True)  # for the GPU, which the other side is about to use
            self._shift_work.rest()

    def _updated(self, event: Updated) -> None:
        step, inputs = self._recorder.step, event.inputs
        step.step, step.epoch, step.lr = event.step, self._recorder.epoch, event.lr
        step.samples, step.backwards = inputs.samples, inputs.backwards
        if self._shift_work:
            self._shift_work.note_in(step)
        if self._session.is_fingerprinting():
            step.fetched, step.inputs, step.content = inputs.fetched, inputs.inputs, inputs.content
        losses = inputs.losses
        if self._clock.gpu is not None:  # reading one on the GPU would wait for all that is queued by then
            losses = [on_the_host(loss) if type(loss) is torch.Tensor else loss for loss in losses]
        phases, self._phases, ended = self._phases, [], self._clock.now()
        self._unwritten.append(_Unwritten(step, losses, phases, ended))
        if self._at_once or ended.on_the_host - self._written_at > _FLUSH_SECONDS:
            self._written_at = ended.on_the_host
            self._flush(waiting=self._at_once)

    def _flush(self, *, waiting: bool) -> None:
        steps = []
        while self._unwritten and (waiting or self._unwritten[0].ended.has_come):
            step, losses, phases, ended = self._unwritten.popleft()
            for phase, began in phases:
                self._stopwatch.begin(phase, self._clock.seconds(began))
            step.time = self._clock.seconds(ended)
            step.phases = self._stopwatch.end_step(step.time) if self._session.plan.is_timed else {}
            step.loss = sum(float(loss) for loss in losses) if losses else None
            steps.append(step)
        self._recorder.write(*steps)
