"""Runs a service, such as Prefect's server, until its input closes: so the service ends however instep does.

Run as a script, with the standard library alone. The service's command arrives as one line of JSON.
"""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2]))

from instep.launch import descendants

GRACE_SECONDS = 5
REPORT_SECONDS = 20


def hold(command: list[str]) -> int:
    descendants.adopt_orphans()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    service = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
    try:
        while service.poll() is None and not select.select([sys.stdin], [], [], 0.2)[0]:
            pass
    finally:
        service.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            service.wait(GRACE_SECONDS)
        if service.poll() is not None:
            _await_orphans()
        descendants.end_own([service.pid])
    return 1 if service.returncode is None else service.returncode


def _await_orphans() -> None:
    """The flow runs of a worker that died stop their trainings by themselves, and report a crash."""
    deadline = time.monotonic() + REPORT_SECONDS
    with contextlib.suppress(ChildProcessError):
        while time.monotonic() < deadline:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                time.sleep(0.1)


if __name__ == "__main__":
    if (line := sys.stdin.buffer.readline()).endswith(b"\n"):
        sys.exit(hold(json.loads(line)))
