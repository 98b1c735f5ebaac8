"""Runs a service, such as Prefect's server, until its input closes: so the service ends however instep does.

Run as a script, with the standard library alone: lifeline.py COMMAND...
"""

import contextlib
import os
import select
import signal
import subprocess
import sys

GRACE_SECONDS = 5


def hold(command: list[str]) -> int:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    service = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
    try:
        while service.poll() is None and not select.select([sys.stdin], [], [], 0.2)[0]:
            pass
    finally:
        service.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            service.wait(GRACE_SECONDS)
        if service.poll() is None:
            os.killpg(service.pid, signal.SIGKILL)
    return service.wait()


if __name__ == "__main__":
    sys.exit(hold(sys.argv[1:]))
