"""This process's end of the trace, and its place in the training."""

from __future__ import annotations

import atexit
import json
import os
import resource
import sys
import time
import traceback
from collections.abc import Callable
from typing import IO, Any, NoReturn

from instep.probe import frames, heartbeat, versions
from instep.records.folders import read_json, write_whole
from instep.records.plan import Plan
from instep.records.trace import End, Fact, Header, Logged, Record, to_line


class Recorder:
    """Writes one rank's trace. Records wait until `open` is called, as launchers and loader workers are no ranks."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.files = plan.files
        self.rank = int(os.environ.get("RANK", 0))
        self.header: Header | None = None
        self.is_launcher = False
        self.steps = 0  # finished
        self.epoch = 0
        self.logs = 0
        self.evaluated = False  # since the last training step
        self.collectives = 0  # since that evaluation began
        self.last_line = ""  # of the user's, at which this rank last left the process group
        self.facts: dict[str, Any] = {}
        self.replicas: list[Recorder] = []  # the further ranks that this process holds, under Keras
        self.before_end: list[Callable[[], None]] = []
        self.device_memory: Callable[[], int] | None = None
        self._file: IO[str] | None = None
        self._early: list[Record] = []
        self._owner = 0
        self._ended = False
        self._guide: dict[str, Any] | None = None

    def open(self, *, rank: int, world: int, framework: str, device: str, backend: str) -> None:
        """Declares this process a rank. A later call corrects the header."""
        header = Header(rank, world, framework, device, backend, versions.loaded())
        if header == self.header:
            return
        if self._owner != os.getpid() or rank != self.rank:
            self._file = self.files.trace(rank).open("a", encoding="utf-8")
            self._owner = os.getpid()
        self.rank, self.header = rank, header
        heartbeat.start(self)
        early, self._early = self._early, []
        self.write(header, *early)
        self.fact("budget", self.plan.steps)

    def withdraw(self) -> None:
        """Declares this process no rank after all: it only starts them."""
        self.is_launcher = True
        if self._owner == os.getpid():
            self.files.trace(self.rank).unlink(missing_ok=True)
        self._file, self._owner, self.header = None, 0, None

    def write(self, *records: Record) -> None:
        for replica in self.replicas:  # what the script logs is true of them all
            replica.write(*(record for record in records if isinstance(record, Logged)))
        if self._file is None:
            self._early += records
        elif self._owner == os.getpid():
            self._file.write("".join(map(to_line, records)))
            self._file.flush()

    def fact(self, name: str, value: Any = True) -> None:
        if self.facts.get(name) != value:
            self.facts[name] = value
            self.write(Fact(name, value))

    def add_to_fact(self, name: str, item: str | int) -> None:
        """For facts that are lists: "controls" that were applied, "unsupported" set-ups, "blocked" publications."""
        known = self.facts.get(name, [])
        if item not in known:
            self.fact(name, [*known, item])

    def log(self, name: str, value: float, source: str, label: float | None = None) -> None:
        self.logs += 1
        self.write(Logged(name, value, self.steps, source, label, self.epoch, self.evaluated, self.collectives))

    @property
    def guide(self) -> dict[str, Any]:
        """What a reference must know of the candidate; empty elsewhere. Waits until the candidate has run."""
        while self.plan.is_reference and self._guide is None:
            self._guide = read_json(self.files.guide)
            if self._guide is None:
                time.sleep(0.01)
        return self._guide or {}

    def end(self, reason: str, message: str = "", where: str = "") -> None:
        if self._ended or self._owner != os.getpid():
            return
        self._ended = True
        when = time.time()
        for replica in self.replicas:
            replica.end(reason, message, where)
        for callback in self.before_end:
            callback()
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        self.write(End(reason, when, message, self.device_memory() if self.device_memory else resident))
        world = self.header.world if self.header else 1
        ending = {"reason": reason, "time": when, "message": message, "world": world, "steps": self.steps}
        ending["where"] = where or self.last_line
        write_whole(self.files.message("end", self.rank), json.dumps(ending))

    def stop_at_budget(self) -> NoReturn:
        """Ends the script. The rank stays until all have come this far, or a peer's collective would break."""
        self.end("budget", where=heartbeat.position(sys._getframe()))
        sys.stdout.flush()
        sys.stderr.flush()
        world = self.header.world if self.header else 1
        # Pinned weights are junk: no `finally` block may publish them, so such a rank waits to be ended.
        while self.plan.controls.pinned_weights or len(self.files.messages("end")) < world:
            time.sleep(0.05)
        raise SystemExit(0)

    def crashed(self, error: BaseException) -> None:
        report = traceback.TracebackException.from_exception(error)
        report.stack[:] = [entry for entry in report.stack if not entry.filename.startswith(os.path.dirname(__file__))]
        own = [frames.describe(e.filename, e.lineno or 0) for e in report.stack if frames.is_users(e.filename)]
        self.end("error", "".join(report.format()), own[-1] if own else "")


_current: Recorder | None = None


def begin(plan: Plan) -> None:
    global _current
    this = _current = Recorder(plan)
    previous = sys.excepthook

    def on_exception(kind: type[BaseException], error: BaseException, where: Any) -> None:
        this.crashed(error)
        previous(kind, error, where)

    sys.excepthook = on_exception
    atexit.register(this.end, "exit")


def active() -> Recorder | None:
    """The recorder, if instep runs this process."""
    return _current


def current() -> Recorder:
    assert _current is not None, "the probe has not started"
    return _current
