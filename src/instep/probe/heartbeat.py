"""A thread that tells the orchestrator, once a second, how far this rank is and where it stands."""

from __future__ import annotations

import contextlib
import json
import linecache
import os
import sys
import threading
import time
from dataclasses import asdict
from pathlib import Path
from types import FrameType

from instep.probe import frames
from instep.probe.recorder import Recorder
from instep.records.folders import heartbeat_pipe
from instep.records.messages import Heartbeat
from instep.records.plan import Plan

# Where the innermost Python frame is while a rank waits for its peers.
_WAITING_PLACES = [
    os.path.join("torch", "distributed", ""),
    os.path.join("torch", "autograd", "graph.py"),
    os.path.join("tensorflow", "python", "eager", "execute.py"),
    os.path.join("torch", "nn", "parallel", "distributed.py"),
]
# NCCL spins while it waits, and blocks wherever the host next needs a result, so only time tells a hang there.
_GPU_PATIENCE = 25
_MOST_CHARACTERS = 300  # a pipe keeps a line whole up to 4,096 bytes, and JSON may take 12 for a character
_GRAPH_PATIENCE = 5  # TensorFlow waits for its input at the same place as for its peers


class HeartbeatThread:
    def __init__(self, recorder: Recorder, plan: Plan) -> None:
        self._recorder, self._plan = recorder, plan
        self._running_in = 0

    def start(self) -> None:
        if self._running_in != os.getpid():
            self._running_in = os.getpid()
            threading.Thread(target=self._beat, name="instep-heartbeat", daemon=True).start()

    def _beat(self) -> None:
        recorder, gpu = self._recorder, self._plan.gpu
        main, parent = threading.main_thread().ident or 0, os.getppid()
        used, waiting_since = time.process_time(), None
        while header := recorder.header:
            frame = sys._current_frames().get(main)
            idle = gpu or time.process_time() - used < 0.03
            used = time.process_time()
            waiting = frame is not None and idle and not recorder.is_resting and _is_collective(frame, gpu)
            waiting_since = (waiting_since or time.monotonic()) if waiting else None
            patience = _GPU_PATIENCE if gpu else _GRAPH_PATIENCE if "Strategy" in header.backend else 1
            where = frames.position(frame)[:_MOST_CHARACTERS]
            heartbeat = Heartbeat(time.monotonic_ns(), recorder.steps, header.world, where, waiting_since, patience)
            del frame
            with contextlib.suppress(OSError):
                self._send(heartbeat)
            time.sleep(1)
            if os.getppid() != parent and os.getppid() == 1:
                os._exit(1)  # even the supervisor is gone
        self._running_in = 0

    def _send(self, heartbeat: Heartbeat) -> None:
        pipe = os.open(heartbeat_pipe(Path(self._plan.temporary)), os.O_WRONLY | os.O_NONBLOCK)
        try:
            os.write(pipe, json.dumps([self._recorder.rank, asdict(heartbeat)]).encode() + b"\n")
        finally:
            os.close(pipe)


def _is_collective(frame: FrameType, gpu: bool) -> bool:
    filename = frame.f_code.co_filename
    source = linecache.getline(filename, frame.f_lineno)
    blocking = (".wait()", ".item()", "synchronize(") if gpu else (".wait()",)
    places = [*_WAITING_PLACES, frames.PROBE_FOLDER] if gpu else _WAITING_PLACES  # the probe reads results back
    return any(place in filename for place in places) or any(call in source for call in blocking)
