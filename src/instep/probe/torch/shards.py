"""For a reference: which rows of its batch each of the candidate's ranks had."""

from __future__ import annotations

import collections
import itertools

from instep.probe import recorder

_record = 0
_rows: list[list[int]] = []


def next_record() -> None:
    global _record, _rows
    _record, _rows = _record + 1, []


def locate(forward: int, marks: list[int]) -> None:
    """Finds the rows of this forward pass among those of the candidate's ranks, by fingerprint or else by place."""
    global _rows
    steps = recorder.current().guide.get("inputs", [])
    theirs: list[list[int]] = steps[_record][forward] if _record < len(steps) and forward < len(steps[_record]) else []
    if sum(map(len, theirs)) != len(marks):
        _rows = []
        return
    places = collections.defaultdict(collections.deque)  # type: ignore[var-annotated]
    for row, mark in enumerate(marks):
        places[mark].append(row)
    if collections.Counter(marks) == collections.Counter(itertools.chain(*theirs)):
        _rows = [[places[mark].popleft() for mark in rank] for rank in theirs]
    else:
        numbers = itertools.count()
        _rows = [[next(numbers) for _ in rank] for rank in theirs]


def are_located() -> bool:
    return bool(_rows)


def split(size: int) -> list[list[int]]:
    """The rows of each rank, for a tensor whose first dimension is `size`: the batch, or the batch times a length."""
    total = sum(map(len, _rows))
    if total and size % total == 0:
        each = size // total
        return [[row * each + inner for row in rank for inner in range(each)] for rank in _rows if rank]
    parts = min(size, recorder.current().guide.get("merged", 1))
    return [list(range(size * part // parts, size * (part + 1) // parts)) for part in range(parts)]
