"""For a reference's controls: which rows of its batch each of the candidate's ranks had."""

from __future__ import annotations

import collections
import itertools

from instep.probe.session import Session
from instep.probe.torch.events import Forward, Updated


class Shards:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._record = 0
        self._rows: list[list[int]] = []
        session.events.on(Forward, self._locate)
        session.events.on(Updated, self._next_record)

    def are_located(self) -> bool:
        return bool(self._rows)

    def split(self, size: int) -> list[list[int]]:
        """The rows of each rank, for a tensor whose first dimension is `size`: the batch, or that times a length."""
        total = sum(map(len, self._rows))
        if total and size % total == 0:
            each = size // total
            return [[row * each + inner for row in rank for inner in range(each)] for rank in self._rows if rank]
        parts = min(size, self._session.reference.merged)
        return [list(range(size * part // parts, size * (part + 1) // parts)) for part in range(parts)]

    def _next_record(self, _: Updated) -> None:
        self._record, self._rows = self._record + 1, []

    def _locate(self, event: Forward) -> None:
        """Finds the rows of this forward pass among those of the candidate's ranks, by fingerprint or else by place."""
        if event.place is None:
            return
        steps, marks = self._session.reference.inputs, event.samples.marks
        forwards = steps[self._record] if self._record < len(steps) else []
        theirs = forwards[event.place] if event.place < len(forwards) else []
        if sum(map(len, theirs)) != len(marks):
            self._rows = []
        elif collections.Counter(marks) == collections.Counter(itertools.chain(*theirs)):
            places: dict[int, collections.deque[int]] = collections.defaultdict(collections.deque)
            for row, mark in enumerate(marks):
                places[mark].append(row)
            self._rows = [[places[mark].popleft() for mark in rank] for rank in theirs]
        else:
            numbers = itertools.count()
            self._rows = [[next(numbers) for _ in rank] for rank in theirs]
