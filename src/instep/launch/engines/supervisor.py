"""The parent of a job's processes on one node. It ends them all, and their descendants, when its input closes.

That pipe closes however instep ends, SIGKILL included. Run as a script, with the standard library alone; the job
arrives as one line of JSON on the same pipe, so that secrets touch no disk. In a container it has the image's Python.
"""

import json
import os
import select
import shutil
import signal
import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[3]))

from instep.launch import descendants
from instep.launch.engines.base import JobSpec
from instep.launch.engines.heartbeats import Heartbeats
from instep.launch.guards import mounts
from instep.launch.guards.spawning import Spawn, execute
from instep.launch.guards.start import start
from instep.records.folders import write_whole

_NOT_STARTED = 127


def supervise(job: JobSpec, lifeline: int, spawn: Spawn = execute) -> None:
    """Runs the job until the file descriptor `lifeline` becomes readable or a signal asks for the end."""
    descendants.adopt_orphans()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit(1))
    job.temporary.mkdir(mode=0o700, exist_ok=True)
    heartbeats, supervisor = Heartbeats(job), os.getpid()
    leaders: list[int] = []
    try:
        started = start(job, spawn)
        leaders += filter(None, started.ids)
        running = dict(zip((process.number for process in job.processes), started.ids, strict=False))
        events = select.poll()
        for descriptor in (lifeline, started.listener):
            if descriptor is not None:
                events.register(descriptor, select.POLLIN)
        while lifeline not in (ready := dict(events.poll(20))):
            for listener, event in ready.items():
                started.answer() if event & select.POLLIN else events.unregister(listener)
            heartbeats.pass_on()
            for process, identity in list(running.items()):
                if (code := _status(identity)) is not None:
                    write_whole(job.files.message("exit", process), json.dumps({"code": code, "time": time.time()}))
                    del running[process]
    finally:
        if os.getpid() == supervisor:  # a forked rank passes through here
            _tidy(job, leaders)


def _tidy(job: JobSpec, leaders: list[int]) -> None:
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    descendants.end_own(leaders)
    shutil.rmtree(job.temporary, ignore_errors=True)
    mounts.tidy(job.files)


def _status(identity: int | None) -> int | None:
    if identity is None:
        return _NOT_STARTED
    ended, status = os.waitpid(identity, os.WNOHANG)
    return os.waitstatus_to_exitcode(status) if ended else None


if __name__ == "__main__":
    if (line := sys.stdin.buffer.readline()).endswith(b"\n"):
        supervise(JobSpec.from_json(json.loads(line)), sys.stdin.fileno())
