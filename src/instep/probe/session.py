"""The probe's state in one process: its plan, its place in the training, and all that listens to its events."""

from __future__ import annotations

import atexit
import json
import sys
import time
import traceback
from collections.abc import Callable
from functools import cached_property
from typing import Any, NoReturn

from instep.probe import frames, own_modules, versions
from instep.probe.events import Events, RankKnown
from instep.probe.heartbeat import HeartbeatThread
from instep.probe.recorder import Recorder
from instep.records.facts import Applied, including
from instep.records.folders import write_whole
from instep.records.plan import Placed, Plan
from instep.records.reference import ReferencePlan
from instep.records.trace import EndReason, Header

_FIRST_STEPS = 3  # of a full run, in which its samples are fingerprinted; later steps cost next to nothing
_KERAS_PACKAGES = ("tensorflow.", "keras.", "tf_keras.")


class Session:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.files = plan.files
        self.events = Events()
        self.recorder = Recorder(plan.files)  # of this process's first rank, which under PyTorch is its only one
        self.facts = self.recorder.facts
        self.is_launcher = False
        self.last_line = ""  # of the script's, at which this rank last left the process group
        self.before_end: list[Callable[[], None]] = []
        self.while_waiting: list[Callable[[], object]] = []  # for the candidate: work that would come later anyway
        self._heartbeat = HeartbeatThread(self.recorder, plan)
        self._follows_every_step = plan.follows_every_step
        self._lacking: list[str] = []
        self._ended = False

    @cached_property
    def reference(self) -> ReferencePlan:
        """Empty, unless this is a reference: then reading it waits until the candidate has run."""
        if not self.plan.is_reference:
            return ReferencePlan()
        while not self.files.reference_plan.exists():
            if self.while_waiting:
                self.while_waiting.pop()()
            time.sleep(self.plan.pause)
        return ReferencePlan.from_json(self.files.reference_plan.read_text("utf-8"))

    @property
    def seat(self) -> tuple[int, int]:
        """Which share of the samples this rank of a reference gets, and how many there are."""
        seats, recorder = self.reference.seats, self.recorder
        return (seats[recorder.rank], max(seats) + 1) if seats else (recorder.rank, recorder.world)

    @property
    def placements(self) -> dict[str, Placed]:
        """Of this rank's weights, if it is laid out as the candidate is."""
        by_rank = self.plan.controls.placements
        is_alike = not self.plan.is_reference or self.reference.deal == "redealt"
        return by_rank[self.recorder.rank] if by_rank and is_alike else {}

    def is_fingerprinting(self, recorder: Recorder | None = None) -> bool:
        """Whether the step under way has its model's calls and its samples looked at."""
        return self._follows_every_step or (recorder or self.recorder).steps < _FIRST_STEPS

    def open(self, *, rank: int, world: int, framework: str, device: str, backend: str, replica: int = 0) -> Recorder:
        """Declares this process a rank, or one more. A later call corrects what was declared."""
        if replica > len(self.recorder.replicas):
            self.recorder.replicas.append(Recorder(self.files))
        recorder = [self.recorder, *self.recorder.replicas][replica]
        header = Header(rank, world, framework, device, backend, versions.loaded())
        if header != recorder.header:
            recorder.open(header)
            recorder.facts.budget = self.plan.steps
            self._heartbeat.start()
            self._record_lacking()
        return recorder

    def withdraw(self) -> None:
        """Declares this process no rank after all: it only starts them."""
        self.is_launcher = True
        self.recorder.discard()

    def become_rank(self, rank: int) -> None:
        """In a process that the script has started."""
        self.is_launcher, self.recorder.rank = False, rank
        self.events.send(RankKnown(rank))

    def applied(self, control: Applied) -> None:
        if control not in self.facts.controls:
            self.facts.controls += (control,)

    def blocked(self, publication: str) -> None:
        self.facts.blocked = including(self.facts.blocked, publication)

    def unsupported(self, setup: str) -> None:
        self.facts.unsupported = including(self.facts.unsupported, setup)

    def unmatched(self, draw: str) -> None:
        self.facts.unmatched_draws = including(self.facts.unmatched_draws, draw)

    def lacks(self, target: str) -> None:
        """Something that the probe must patch is not there."""
        self._lacking.append(target)
        self._record_lacking()

    def _record_lacking(self) -> None:
        # Libraries import TensorFlow into trainings that never use it.
        with_keras = self.recorder.header is not None and self.recorder.header.is_keras
        needed = (target for target in self._lacking if with_keras or not target.startswith(_KERAS_PACKAGES))
        self.facts.missing_patches = including((), *needed)

    def end(self, reason: EndReason, where: str = "", traceback: str = "") -> None:
        if self._ended or not self.recorder.is_open:
            return
        self._ended = True
        when = time.time()
        for callback in self.before_end:
            callback()
        write_whole(self.files.imports(self.recorder.rank), json.dumps(own_modules.files()))
        for recorder in [*self.recorder.replicas, self.recorder]:
            recorder.end(reason, when, where or self.last_line, traceback)

    def stop_at_budget(self) -> NoReturn:
        """Ends the script. The rank stays until all have come this far, or a peer's collective would break."""
        self.end("budget", frames.position(sys._getframe()))
        sys.stdout.flush()
        sys.stderr.flush()
        # Pinned weights are junk: no `finally` block may publish them, so such a rank waits to be ended.
        while self.plan.controls.pinned_weights or len(self.files.numbers("end")) < self.recorder.world:
            time.sleep(self.plan.pause)
        raise SystemExit(0)

    def crashed(self, error: BaseException) -> None:
        report = traceback.TracebackException.from_exception(error)
        report.stack[:] = [entry for entry in report.stack if not entry.filename.startswith(frames.PROBE_FOLDER)]
        own = [frames.describe(e.filename, e.lineno or 0) for e in report.stack if frames.is_users(e.filename)]
        self.end("error", own[-1] if own else "", "".join(report.format()))


_current: Session | None = None


def begin_session(plan: Plan) -> Session:
    global _current
    session = _current = Session(plan)
    previous = sys.excepthook

    def on_exception(kind: type[BaseException], error: BaseException, where: Any) -> None:
        session.crashed(error)
        previous(kind, error, where)

    sys.excepthook = on_exception
    atexit.register(session.end, "exit")
    return session


def active_session() -> Session | None:
    """The session, if instep runs this process."""
    return _current


def current_session() -> Session:
    assert _current is not None, "the probe has not started"
    return _current
