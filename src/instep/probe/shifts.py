"""Lets two live trainings take turns of some steps, so that both meet the same state of the machine."""

from __future__ import annotations

import time
from pathlib import Path

from instep.probe.session import Session
from instep.records.folders import TrainingFolder
from instep.records.plan import Shifts


class ShiftWork:
    """Every rank rests after the same steps, and rank 0 says so. Both sides work their first shift together."""

    def __init__(self, session: Session, shifts: Shifts) -> None:
        self._session, self._shifts = session, shifts
        self._other = TrainingFolder(Path(shifts.other))
        self.shift = 0

    def is_over(self, step: int) -> bool:
        return int((step + 1) / self._shifts.steps) > self.shift

    def rest(self) -> None:
        self.shift += 1
        if self._session.recorder.rank == 0:
            self._session.files.say_shifts_worked(self.shift)
        while self._other.shifts_worked() < self.shift + (not self._shifts.goes_first):
            time.sleep(self._session.plan.pause)
