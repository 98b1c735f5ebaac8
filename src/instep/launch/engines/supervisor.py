"""The parent of a job's processes on one node. It ends them all, and their descendants, when its input closes.

That pipe closes however instep ends, SIGKILL included. Run as a script, with the standard library alone; the job
arrives as one line of JSON on the same pipe, so that secrets touch no disk.
"""

import contextlib
import ctypes
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from typing import Any

_PR_SET_CHILD_SUBREAPER = 36


def supervise(job: dict[str, Any], lifeline: int) -> None:
    """Runs the job until the file descriptor `lifeline` becomes readable or a signal asks for the end."""
    if sys.platform == "linux":
        # Orphans become our children, so a daemon that a rank started can't slip away.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit(1))
    os.makedirs(job["temporary"], mode=0o700, exist_ok=True)
    running: dict[str, subprocess.Popen[bytes]] = {}
    started: list[int] = []
    try:
        for process in job["processes"]:
            if child := _start(process):
                running[process["exit"]] = child
                started.append(child.pid)
        while not select.select([lifeline], [], [], 0.02)[0]:
            for path, child in list(running.items()):
                if (code := child.poll()) is not None:
                    _report_exit(path, code)
                    del running[path]
    finally:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)
        _end_all(started)
        shutil.rmtree(job["temporary"], ignore_errors=True)


def _start(process: dict[str, Any]) -> "subprocess.Popen[bytes] | None":
    with open(process["log"], "ab", buffering=0) as log:
        try:
            return subprocess.Popen(
                process["argv"],
                cwd=process["cwd"],
                env={**os.environ, **process["env"]},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        except OSError as error:
            log.write(f"Can't start {process['argv'][0]}: {error.strerror}\n".encode())
            _report_exit(process["exit"], 127)
            return None


def _report_exit(path: str, code: int) -> None:
    draft = f"{path}.part"
    with open(draft, "w") as file:
        json.dump({"code": code, "time": time.time()}, file)
    os.replace(draft, path)


def _children() -> list[int]:
    found = []
    for name in os.listdir("/proc"):
        with contextlib.suppress(OSError, ValueError), open(f"/proc/{int(name)}/stat") as stat:
            if int(stat.read().rpartition(")")[2].split()[1]) == os.getpid():
                found.append(int(name))
    return found


def _end_all(groups: list[int]) -> None:
    if sys.platform != "linux":
        for group in groups:
            with contextlib.suppress(OSError):
                os.killpg(group, signal.SIGKILL)
        return
    # Each generation's orphans fall to us in turn. An unreaped child's id can't have gone to a stranger.
    while children := _children():
        for child in children:
            os.kill(child, signal.SIGKILL)
        for child in children:
            os.waitpid(child, 0)


if __name__ == "__main__":
    if line := sys.stdin.buffer.readline():
        supervise(json.loads(line), sys.stdin.fileno())
