"""Imports torch once, under the training's interpreter, and forks a supervisor for each job that it is sent.

Its input is a socket, over which each job's lifeline arrives. It ends when that closes. The supervisor forks the ranks
in turn, within their guard, and each of them comes back here to run the script.
"""

import atexit
import contextlib
import gc
import importlib
import json
import os
import signal
import socket
import sys

_own_path = sys.path[:] if getattr(sys.flags, "safe_path", False) else sys.path[1:]
sys.path[:] = [os.path.abspath(os.path.join(__file__, *[os.pardir] * 4)), *_own_path]

from instep.launch.engines.base import JobSpec  # noqa: E402
from instep.launch.engines.supervisor import supervise  # noqa: E402
from instep.launch.guards.spawning import Forked, fork  # noqa: E402
from instep.probe import warm  # noqa: E402

sys.path[:] = _own_path


def serve() -> None:
    gc.disable()
    for name in warm.MODULES:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(fileno=os.dup(0)) as requests:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # no fork may keep it open, or our death would go unnoticed
        while lifelines := socket.recv_fds(requests, 1, 1)[1]:
            with socket.socket(fileno=lifelines[0]) as lifeline:
                if not os.fork():
                    requests.close()
                    _supervise(lifeline)


def _supervise(lifeline: socket.socket) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setsid()
    with lifeline.makefile("rb") as order:
        line = order.readline()
    if line.endswith(b"\n"):
        supervise(JobSpec.from_json(json.loads(line)), lifeline.fileno(), fork)
    lifeline.send(b".", socket.MSG_NOSIGNAL)
    os._exit(0)


def _leave() -> None:
    """After all other exit handlers. Taking torch apart would copy each of its pages, and keep the check waiting."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(status)


def main() -> None:
    try:
        return serve()
    except Forked as forked:
        argv = forked.argv
    gc.collect()  # or a socket of the supervisor's would later close a descriptor that is the script's by then
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))
    warm.run(argv)


if __name__ == "__main__":
    status = 1
    atexit.register(_leave)
    try:
        main()
        status = 0
    except SystemExit as leaving:
        status = leaving.code if isinstance(leaving.code, int) else int(leaving.code is not None)
        raise
