"""The two ways to start a process of a training: as a new program, or as a fork of one that has imported torch."""

import os
import signal
import subprocess
from collections.abc import Callable, Sequence

from instep.launch.engines.base import Process

# From the processes and their logs to their ids. None stands for one whose program could not be started.
Spawn = Callable[[Sequence[Process], Sequence[int]], list[int | None]]

_NOTHING = os.open(os.devnull, os.O_RDONLY)  # Popen would open it for writing, and be paused
_children: list["subprocess.Popen[bytes]"] = []  # held, or Popen would reap them and their status be lost


class Forked(BaseException):
    """Takes a forked process out of the supervisor's calls, which must not tidy up on its way."""

    def __init__(self, argv: list[str]) -> None:
        self.argv = argv


def execute(processes: Sequence[Process], logs: Sequence[int]) -> list[int | None]:
    return list(map(_execute, processes, logs))


def _execute(process: Process, log: int) -> int | None:
    try:
        child = subprocess.Popen(
            process.argv,
            cwd=process.cwd,
            env=os.environ | process.env,
            stdin=_NOTHING,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    except OSError as error:
        os.write(log, f"Can't start {process.argv[0]}: {error.strerror}\n".encode())
        return None
    _children.append(child)
    return child.pid


def fork(processes: Sequence[Process], logs: Sequence[int]) -> list[int | None]:
    ids: list[int | None] = []
    for process, log in zip(processes, logs, strict=True):
        if not (child := os.fork()):
            os.setsid()
            for source, target in ((_NOTHING, 0), (log, 1), (log, 2)):
                os.dup2(source, target)
            signal.signal(signal.SIGINT, signal.default_int_handler)
            for number in (signal.SIGTERM, signal.SIGHUP):
                signal.signal(number, signal.SIG_DFL)
            os.chdir(process.cwd)
            os.environ.update(process.env)
            raise Forked(process.argv)
        ids.append(child)
    return ids
