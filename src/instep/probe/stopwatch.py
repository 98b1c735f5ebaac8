"""Adds up the phases of a step."""

from __future__ import annotations

from instep.records.trace import Phase


class Stopwatch:
    def __init__(self, between_steps: Phase) -> None:
        self._between_steps = self._phase = between_steps
        self._since: float | None = None
        self._spent: dict[str, float] = {}

    def begin(self, phase: Phase, when: float) -> None:
        if self._since is not None:
            self._spent[self._phase.value] = self._spent.get(self._phase.value, 0.0) + when - self._since
        self._phase, self._since = phase, when

    def end_step(self, when: float) -> dict[str, float]:
        self.begin(self._between_steps, when)
        spent, self._spent = self._spent, {}
        return {phase: round(seconds, 7) for phase, seconds in spent.items()}
