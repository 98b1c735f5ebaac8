"""Gathers the heartbeats of a node's ranks through a pipe, so that the shared folder gets one file for all of them."""

import contextlib
import json
import os
import time
from typing import Any

from instep.launch.engines.base import JobSpec
from instep.records.folders import heartbeat_pipe, write_whole

_WRITE_SECONDS = 1.0


class Heartbeats:
    def __init__(self, job: JobSpec) -> None:
        pipe = heartbeat_pipe(job.temporary)
        with contextlib.suppress(FileExistsError):  # two of Slurm's nodes may be one machine
            os.mkfifo(pipe, 0o600)
        self._pipe = os.open(pipe, os.O_RDWR | os.O_NONBLOCK)
        self._file = job.files.heartbeats_of_node(job.processes[0].number)
        self._latest: dict[int, Any] = {}
        self._is_new, self._written_at = False, 0.0

    def pass_on(self) -> None:
        with contextlib.suppress(BlockingIOError):
            for line in os.read(self._pipe, 1 << 20).splitlines():  # more than a pipe holds, so each line is whole
                rank, heartbeat = json.loads(line)
                self._latest[rank], self._is_new = heartbeat, True
        if self._is_new and time.monotonic() - self._written_at > _WRITE_SECONDS:
            self._is_new, self._written_at = False, time.monotonic()
            with contextlib.suppress(OSError):
                write_whole(self._file, json.dumps(self._latest))
