"""Counts steps. Optimizers that take turns, as a GAN's do, share one."""

from __future__ import annotations


class Turns:
    def __init__(self) -> None:
        self.step = 0
        self._taken: set[int] = set()

    @property
    def is_first(self) -> bool:
        """Whether the optimizer that came last has opened its step."""
        return len(self._taken) == 1

    def take(self, optimizer: int) -> int:
        """The step that this call of the optimizer belongs to."""
        if optimizer in self._taken:
            self.end_step()
        self._taken.add(optimizer)
        return self.step

    def end_step(self) -> None:
        self.step += bool(self._taken)
        self._taken.clear()
