"""Reads the messages of a running training, and tells when and how it has ended."""

import re
import signal
import time
from dataclasses import dataclass
from typing import Literal

from instep.errors import MachineError
from instep.launch.inbox import Inbox
from instep.records.folders import TrainingFolder
from instep.records.messages import Heartbeat, ProcessExit, RankEnd

# How long every rank must sit idle in a collective, with none left to join it, before that is called a hang.
HANG_SECONDS = 12.0

_PEER_IS_GONE = re.compile(
    r"Connection (closed|reset) by peer|Broken pipe|remote process exited|Read error"
    r"|tasks are unhealthy|heartbeat timeout"  # TensorFlow's
)
_COLLECTIVES_DIFFER = re.compile(r"gloo::EnforceNotMet|op\.preamble\.length|mismatch between collectives")
_NCCL_GAVE_UP = "Watchdog caught collective operation timeout"
_PORT_IS_TAKEN = re.compile(r"EADDRINUSE|[Aa]ddress already in use")


@dataclass
class Ending:
    status: Literal["finished", "budget", "crashed", "timeout", "diverged"]
    message: str = ""
    log: str = ""
    killed: bool = False


class Watch:
    def __init__(self, files: TrainingFolder, processes: int, *, launchers: bool = False) -> None:
        """`launchers`: the processes are a command on each node, and no ranks."""
        self._files, self._inbox = files, Inbox(files)
        self._processes, self._launchers = processes, launchers or processes == 1
        self._still: tuple[object, float] = (None, 0.0)
        self._failing_since: float | None = None
        self.steps = 0

    def poll(self, *, wait_for_exit: bool) -> Ending | None:
        self._inbox.look()
        exits, ends, heartbeats = self._inbox.exits, self._inbox.ends, self._inbox.heartbeats
        for reason in self._inbox.unstarted.values():
            raise MachineError(reason)
        self.steps = min((heartbeat.steps for heartbeat in heartbeats.values()), default=0)
        if refusal := self._inbox.refusals:  # the script may hide that its processes have ended
            return Ending("crashed", refusal[0])
        stopped = [end for end in ends.values() if end.reason == "budget"]
        if stopped and len(stopped) >= stopped[0].world:
            lingering = time.time() - max(end.time for end in stopped) > 10
            return Ending("budget") if not wait_for_exit or lingering or len(exits) == self._processes else None
        if any(status.code for status in exits.values()) or any(end.reason == "error" for end in ends.values()):
            # A moment, for the rank that died first to be reaped: its peers may have noticed sooner.
            self._failing_since = self._failing_since or time.monotonic()
            if time.monotonic() - self._failing_since < 0.25:
                return None
            self._inbox.hear()
            return self._crash(exits, ends, heartbeats)
        if len(exits) == self._processes:
            return Ending("finished")
        return self._hang(ends, heartbeats)

    def timed_out(self, seconds: float) -> Ending:
        self._inbox.hear()
        where = self._positions(self._inbox.ends, self._inbox.heartbeats)
        message = f"It ran into its timeout of {seconds:g} s, after {self.steps} steps."
        return Ending("timeout", message, where or self._tail(0))

    def _hang(self, ends: dict[int, RankEnd], heartbeats: dict[int, Heartbeat]) -> Ending | None:
        live = {rank: heartbeat for rank, heartbeat in heartbeats.items() if rank not in ends}
        everyone = bool(heartbeats) and len(heartbeats) >= max(heartbeat.world for heartbeat in heartbeats.values()) > 1
        if not (live and everyone and all(heartbeat.waiting_since for heartbeat in live.values())):
            self._still = (None, 0.0)
            return None
        state = [(rank, heartbeat.steps, heartbeat.waiting_since) for rank, heartbeat in sorted(live.items())]
        if state != self._still[0]:
            self._still = (state, time.monotonic())
        if time.monotonic() - self._still[1] < HANG_SECONDS * max(heartbeat.patience for heartbeat in live.values()):
            return None
        return Ending("diverged", "The ranks took different paths, and hang.", self._positions(ends, heartbeats))

    def _crash(
        self, exits: dict[int, ProcessExit], ends: dict[int, RankEnd], heartbeats: dict[int, Heartbeat]
    ) -> Ending:
        errors = sorted((end.time, rank, end.traceback) for rank, end in ends.items() if end.reason == "error")
        failed = sorted((status.time, number, status.code) for number, status in exits.items() if status.code)
        logs = [self._tail(number) for _, number, _ in failed]
        if any(_PORT_IS_TAKEN.search(text) for text in [*logs, *(error[2] for error in errors)]):
            raise MachineError("Another program took the port that the ranks were to meet on.", passing=True)
        for _, rank, traceback in errors:
            if not _PEER_IS_GONE.search(traceback) and not _COLLECTIVES_DIFFER.search(traceback):
                return Ending("crashed", f"Rank {rank} died first, with {_exception_line(traceback)}", traceback)
        if any(_NCCL_GAVE_UP in self._tail(number, 1000) for _, number, _ in failed):
            return self._given_up(ends, heartbeats)
        mismatch = any(_COLLECTIVES_DIFFER.search(text) for text in [*logs, *(error[2] for error in errors)])
        alone = [entry for entry in failed if entry[1] not in ends or ends[entry[1]].reason != "error"]
        if self._launchers and any(end.reason == "exit" for end in ends.values()) and errors:
            alone = []  # a launcher's status only repeats that of its ranks
        left = any(end.reason != "error" for end in ends.values())
        if mismatch or (errors and left and not alone):
            what = "their collectives no longer match" if mismatch else "one left while the others waited for it"
            return Ending("diverged", f"The ranks took different paths: {what}.", self._positions(ends, heartbeats))
        if not alone:
            _, rank, traceback = errors[0]
            return Ending("crashed", f"Rank {rank} died first, with {_exception_line(traceback)}", traceback)
        _, number, code = alone[0]
        one_of_several = f"The command on node {number}" if self._launchers else f"Rank {number}"
        who, tail = one_of_several if self._processes > 1 else "The process", self._tail(number)
        if code < 0:
            killed = code == -signal.SIGKILL
            guess = " The system does that when memory runs out." if killed else ""
            return Ending("crashed", f"{who} was ended by {signal.Signals(-code).name}.{guess}", tail, killed)
        return Ending("crashed", f"{who} died first, with exit status {code}: {_exception_line(tail)}", tail)

    def _given_up(self, ends: dict[int, RankEnd], heartbeats: dict[int, Heartbeat]) -> Ending:
        """NCCL aborts the ranks that wait, also for one that is merely slow."""
        where = self._positions(ends, heartbeats)
        if busy := [rank for rank, beat in sorted(heartbeats.items()) if not (beat.waiting_since or rank in ends)]:
            return Ending("crashed", f"NCCL ended the ranks, as they waited too long for rank {busy[0]}.", where)
        return Ending("diverged", "The ranks took different paths, and hung until NCCL ended them.", where)

    def _positions(self, ends: dict[int, RankEnd], heartbeats: dict[int, Heartbeat]) -> str:
        lines = []
        for rank in sorted({*ends, *heartbeats}):
            end, heartbeat = ends.get(rank), heartbeats.get(rank)
            steps = (end or heartbeats[rank]).steps
            where = (end and end.where) or (heartbeat and heartbeat.where) or "an unknown line"
            if end is None:
                lines.append(f"rank {rank}, after {steps} steps, stands at {where}")
            else:
                did = {"exit": "ended; it was last seen at", "error": "broke at", "budget": "reached the budget at"}
                lines.append(f"rank {rank}, after {steps} steps, {did[end.reason]} {where}")
        return "\n".join(lines)

    def _tail(self, number: int, lines: int = 40) -> str:
        try:
            with self._files.log(number).open("rb") as log:
                log.seek(max(0, log.seek(0, 2) - 16_000))
                return "\n".join(log.read().decode(errors="replace").splitlines()[-lines:])
        except FileNotFoundError:
            return ""


def _exception_line(traceback: str) -> str:
    lines = [line for line in traceback.splitlines() if line.strip()]
    named = [line for line in lines if re.match(r"(\[rank\d+\]: )?[\w.]*(Error|Exception|Exit|Interrupt)\b", line)]
    return (named or lines or ["no output"])[-1].strip()[:400]
