"""Records how far the schedulers have come at each step, and reads their rates for the steps beyond the budget."""

from __future__ import annotations

import bisect
import contextlib
import itertools
import time
import warnings
from typing import Any

from instep.probe.session import Session
from instep.probe.torch.events import SchedulerMade, Updated
from instep.records.trace import SCHEDULE_STEPS, Schedule

_MOST_SECONDS = 1.0  # a schedule may count its way up to a step


class ScheduleObserver:
    def __init__(self, session: Session) -> None:
        self._session, self._recorder = session, session.recorder
        self._schedulers: list[Any] = []
        self._advances: list[list[int]] = []  # of each of them, at each step
        session.events.on(SchedulerMade, self._made)
        session.events.on(Updated, self._updated)
        if session.plan.observed.tensors:
            session.before_end.append(self._read_ahead)

    def _made(self, event: SchedulerMade) -> None:
        parts = getattr(event.scheduler, "_schedulers", [])
        self._schedulers = [*(one for one in self._schedulers if one not in parts), event.scheduler]

    def _updated(self, event: Updated) -> None:
        if self._schedulers and self._session.is_fingerprinting():
            counts = [int(getattr(scheduler, "last_epoch", 0)) for scheduler in self._schedulers]
            self._advances[event.step :] = [counts]
            self._recorder.step.advances = max(counts)

    def _read_ahead(self) -> None:
        """Only a schedule that has advanced alike in every step can be foretold."""
        seen = self._advances
        if self._recorder.steps != self._session.plan.steps or {len(counts) for counts in seen} != {
            len(self._schedulers)
        }:
            return
        for place, scheduler in enumerate(self._schedulers):
            paces = {after[place] - before[place] for before, after in itertools.pairwise(seen)}
            if len(paces) == 1 and (pace := paces.pop()) > 0:
                schedule, deadline = Schedule(), time.monotonic() + _MOST_SECONDS
                with contextlib.suppress(Exception), warnings.catch_warnings():  # it may refuse steps past its end
                    warnings.simplefilter("ignore")
                    for step in SCHEDULE_STEPS:
                        schedule.rates.append(_rate_after(scheduler, seen[0][place] + pace * step))
                        if time.monotonic() > deadline:
                            break
                self._recorder.write(schedule)


def _rate_after(scheduler: Any, advances: int) -> float:
    if milestones := getattr(scheduler, "_milestones", None):  # one schedule after another
        place = bisect.bisect_right(milestones, advances)
        return _rate_after(scheduler._schedulers[place], advances - (milestones[place - 1] if place else 0))
    now, scheduler.last_epoch = scheduler.last_epoch, advances
    try:
        return float(max(getattr(scheduler, "_get_closed_form_lr", scheduler.get_lr)()))
    finally:
        scheduler.last_epoch = now
