"""Finds out whether all ranks have come to a point, where a collective would hang if some never do."""

from __future__ import annotations

import collections
import contextlib
import os
import time

from instep.probe.session import Session
from instep.records.folders import read_json, write_whole

_FIRST_WAIT_SECONDS = 3.0
_LATER_WAIT_SECONDS = 0.3  # once a rank has waited in vain, as it will at each of its saves


class Meetings:
    def __init__(self, session: Session) -> None:
        self._files, self._recorder = session.files, session.recorder
        self._held: collections.Counter[str] = collections.Counter()  # by step and model
        self._wait = _FIRST_WAIT_SECONDS

    def all_come(self, model: int) -> bool:
        """Every rank that asks gets the same answer, however late: the first to decide decides for all."""
        this = self._recorder
        occasion = f"{this.steps}.{model}"
        self._held[occasion] += 1
        name = f"{occasion}.{self._held[occasion]}"
        arrivals = [self._files.message(f"came-{name}", rank) for rank in range(this.world)]
        answer, deadline = self._files.message("met", name), time.monotonic() + self._wait
        write_whole(arrivals[this.rank], "false")
        while not (complete := all(path.exists() for path in arrivals)) and not answer.exists():
            if time.monotonic() > deadline:
                break
            time.sleep(0.005)
        write_whole(arrivals[this.rank], "true" if complete else "false")
        with contextlib.suppress(FileExistsError):
            os.link(arrivals[this.rank], answer)
        if not (met := bool(read_json(answer))):
            self._wait = _LATER_WAIT_SECONDS
        return met
