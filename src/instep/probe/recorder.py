"""Writes one rank's trace, and knows how far that rank has come."""

from __future__ import annotations

import json
import os
import resource
import sys
from collections.abc import Callable, Iterable
from dataclasses import asdict
from typing import IO, Any

from instep.probe import frames
from instep.records.facts import Facts
from instep.records.folders import TrainingFolder, write_whole
from instep.records.messages import RankEnd
from instep.records.trace import Act, Called, End, EndReason, Fact, Header, Logged, Record, Step, to_line

_OF_ONE_RANK = ("inference", "draws")  # other facts hold for all ranks of a process


class _RecordedFacts(Facts):
    """Writes each change at once, as the rank may hang or be killed."""

    def __init__(self, write: Callable[[Fact], None]) -> None:
        vars(self)["_write"] = write

    def __setattr__(self, name: str, value: Any) -> None:
        if getattr(self, name) != value:
            vars(self)[name] = value
            vars(self)["_write"](Fact(name, value))


class Recorder:
    """Records wait until `open` is called, as launchers and loader workers are no ranks."""

    def __init__(self, files: TrainingFolder) -> None:
        self._files = files
        self.rank = int(os.environ.get("RANK", 0))
        self.header: Header | None = None
        self.facts: Facts = _RecordedFacts(self.write)
        self.step = Step(0, 0.0)  # the record under way, which the observers fill in
        self.steps = 0  # finished
        self.epoch = 0
        self.logs = 0
        self.is_resting = False  # while the other side takes its turn
        self.evaluated = False  # since the last training step
        self.collectives = 0  # since that evaluation began
        self.device_memory: Callable[[], int] | None = None
        self.share_of_gpu: Callable[[], float] = lambda: 0.0
        self.replicas: list[Recorder] = []  # the further ranks that this process holds, under Keras
        self._file: IO[str] | None = None
        self._early: list[Record] = []
        self._called: set[tuple[Act, str]] = set()
        self._owner = 0

    @property
    def world(self) -> int:
        return self.header.world if self.header else 1

    @property
    def is_open(self) -> bool:
        """Not in a process that was forked from the rank."""
        return self._owner == os.getpid()

    def open(self, header: Header) -> None:
        """A later call corrects the header."""
        if not self.is_open or header.rank != self.rank:
            self._file = self._files.trace(header.rank).open("a", encoding="utf-8")
            self._owner = os.getpid()
        self.rank, self.header = header.rank, header
        early, self._early = self._early, []
        self._append([header, *early])

    def discard(self) -> None:
        if self.is_open:
            self._files.trace(self.rank).unlink(missing_ok=True)
        self._file, self._owner, self.header = None, 0, None

    def write(self, *records: Record) -> None:
        for replica in self.replicas:
            replica.write(*filter(_is_true_of_all, records))
        if self._file is None:
            self._early += records
        else:
            self._append(records)

    def _append(self, records: Iterable[Record]) -> None:
        if self._file and self.is_open:
            self._file.write("".join(map(to_line, records)))
            self._file.flush()

    def called(self, act: Act, name: str = "") -> None:
        """Records the script's innermost line, the first time."""
        if (act, name) not in self._called:
            self._called.add((act, name))
            for frame in frames.users_frames(sys._getframe())[:1]:
                self.write(Called(act, name, *frames.line_of(frame)))

    def log(self, name: str, value: float, source: str, label: float | None = None) -> None:
        self.logs += 1
        if source != "keras":  # whose figures `fit` makes
            self.called("logs", name)
        self.write(Logged(name, value, self.steps, source, label, self.epoch, self.evaluated, self.collectives))

    def end(self, reason: EndReason, when: float, where: str, traceback: str) -> None:
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        peak = self.device_memory() if self.device_memory else resident
        self.write(End(reason, when, traceback, peak, resident, self.share_of_gpu()))
        message = RankEnd(reason, when, self.steps, self.world, where, traceback)
        write_whole(self._files.message("end", self.rank), json.dumps(asdict(message)))


def _is_true_of_all(record: Record) -> bool:
    return isinstance(record, Logged) or (isinstance(record, Fact) and record.name not in _OF_ONE_RANK)
