"""Jobs whose ranks are forked from a process that has imported torch. See `warm_server`."""

import contextlib
import json
import os
import select
import shutil
import socket
import subprocess
from pathlib import Path

from instep.errors import MachineError
from instep.launch import descendants
from instep.launch.engines.base import JobSpec
from instep.launch.guards import caches, mounts
from instep.records.plan import PLAN_VARIABLE

_OF_ONE_TRAINING = (PLAN_VARIABLE, "TMPDIR")


class WarmServer:
    def __init__(self, like: JobSpec) -> None:
        """It serves jobs with that one's interpreter and settings."""
        first = like.processes[0].on_this_node()
        env = os.environ | {name: value for name, value in first.env.items() if name not in _OF_ONE_TRAINING}
        env |= caches.find(env, os.path.realpath(first.cwd), trackers=False).env
        self._requests, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [first.argv[0], str(Path(__file__).with_name("warm_server.py"))],
                cwd=first.cwd,
                env=env,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        self._mark = descendants.mark(self._process.pid)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def start(self, spec: JobSpec) -> "WarmJob":
        lifeline, theirs = socket.socketpair()
        with theirs, contextlib.suppress(ConnectionError):  # `verify` tells
            socket.send_fds(self._requests, [b"."], [theirs.fileno()])
        with contextlib.suppress(ConnectionError):
            lifeline.sendall(json.dumps(spec.to_json()).encode() + b"\n")
        return WarmJob(spec, lifeline, self._mark)

    def stop(self) -> None:
        self._requests.close()
        self._process.wait()


class WarmJob:
    def __init__(self, spec: JobSpec, lifeline: socket.socket, mark: int | None) -> None:
        self._spec, self._lifeline, self._mark = spec, lifeline, mark

    def verify(self) -> None:
        answers = select.poll()
        answers.register(self._lifeline, select.POLLIN)
        if answers.poll(0):
            raise MachineError("The process that supervises the ranks has ended.", passing=True)

    def stop(self) -> None:
        if self._lifeline.fileno() < 0:
            return
        with self._lifeline, contextlib.suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)
            if self._lifeline.recv(1):  # it has tidied up
                return
        descendants.end_marked(self._mark)
        shutil.rmtree(self._spec.temporary, ignore_errors=True)
        mounts.tidy(self._spec.files)
