"""Lets two live trainings take turns of some steps, so that both meet the same state of the machine."""

from __future__ import annotations

import time
from pathlib import Path

from instep.probe.session import Session
from instep.records.folders import TrainingFolder
from instep.records.plan import Shifts
from instep.records.trace import Step


class ShiftWork:
    """Every rank rests after the same steps, and rank 0 says so. Both sides work their first shift together."""

    def __init__(self, session: Session, shifts: Shifts) -> None:
        self._session, self._shifts = session, shifts
        self._other = TrainingFolder(Path(shifts.other))
        self._shift, self._rest, self._unrest = 0, 0.0, 0.0

    def note_in(self, step: Step) -> None:
        step.shift, step.rest, step.unrest = self._shift, self._rest, self._unrest
        self._rest = self._unrest = 0.0

    def is_over(self, step: int) -> bool:
        return int((step + 1) / self._shifts.steps) > self._shift

    def rest(self) -> None:
        session, began = self._session, time.perf_counter()
        self._shift += 1
        if session.recorder.rank == 0:
            session.files.say_shifts_worked(self._shift)
        session.recorder.is_resting = True
        while self._other.shifts_worked() < self._shift + (not self._shifts.goes_first):
            used, since = time.process_time(), time.perf_counter()
            time.sleep(session.plan.pause)
            self._unrest = (time.process_time() - used) / (time.perf_counter() - since)
        session.recorder.is_resting = False
        self._rest = time.perf_counter() - began
