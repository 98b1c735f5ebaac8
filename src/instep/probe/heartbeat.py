"""A thread that tells the orchestrator, once a second, how far this rank is and where it stands."""

from __future__ import annotations

import contextlib
import json
import linecache
import os
import sys
import threading
import time
from types import FrameType
from typing import TYPE_CHECKING

from instep.probe import frames
from instep.records.folders import write_whole

if TYPE_CHECKING:
    from instep.probe.recorder import Recorder

# Where the innermost Python frame is while a rank waits for its peers.
WAITING_PLACES = [
    os.path.join("torch", "distributed", ""),
    os.path.join("torch", "autograd", "graph.py"),
    os.path.join("tensorflow", "python", "eager", "execute.py"),
    os.path.join("torch", "nn", "parallel", "distributed.py"),
]
# NCCL spins while it waits, and blocks wherever the host next needs a result, so only time tells a hang there.
_GPU_PATIENCE = 25
_GRAPH_PATIENCE = 5  # TensorFlow waits for its input at the same place as for its peers

_running_in = 0


def start(recorder: Recorder) -> None:
    global _running_in
    if _running_in != os.getpid():
        _running_in = os.getpid()
        threading.Thread(target=_beat, args=(recorder,), name="instep-heartbeat", daemon=True).start()


def position(frame: FrameType | None) -> str:
    """The user's innermost line, and the lines that called it."""
    own = frames.users_frames(frame) or list(frames.outwards(frame))[:1]
    return "\n    called from ".join(frames.describe(outer.f_code.co_filename, outer.f_lineno) for outer in own[:3])


def _is_collective(frame: FrameType, gpu: bool) -> bool:
    filename = frame.f_code.co_filename
    source = linecache.getline(filename, frame.f_lineno)
    blocking = (".wait()", ".item()", "synchronize(") if gpu else (".wait()",)
    return any(place in filename for place in WAITING_PLACES) or any(call in source for call in blocking)


def _beat(recorder: Recorder) -> None:
    global _running_in
    main, parent, gpu = threading.main_thread().ident or 0, os.getppid(), recorder.plan.gpu
    used, waiting_since = time.process_time(), 0.0
    while header := recorder.header:
        frame, world = sys._current_frames().get(main), header.world
        idle = gpu or time.process_time() - used < 0.03
        used = time.process_time()
        waiting = frame is not None and idle and _is_collective(frame, gpu)
        waiting_since = (waiting_since or time.monotonic()) if waiting else 0.0
        heartbeat = {
            "steps": recorder.steps,
            "world": world,
            "where": position(frame),
            "waiting": waiting_since,
            "patience": _GPU_PATIENCE if gpu else _GRAPH_PATIENCE if "Strategy" in header.backend else 1,
        }
        del frame
        with contextlib.suppress(OSError):
            write_whole(recorder.files.message("heartbeat", recorder.rank), json.dumps(heartbeat))
        time.sleep(1)
        if os.getppid() != parent and os.getppid() == 1:
            os._exit(1)  # even the supervisor is gone
    _running_in = 0
