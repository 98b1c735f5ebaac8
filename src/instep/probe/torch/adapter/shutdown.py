"""Keeps a race of torch's own from aborting or hanging a rank whose script has ended well.

A gloo thread needs the GIL to drop the last collective's tensors. If it asks only once the interpreter is shutting
down, as on a busy machine, the process dies of SIGABRT. If the group is freed first, the two wait for each other.
"""

from __future__ import annotations

import atexit
import contextlib
import time
from pathlib import Path

_MOST_SECONDS = 5.0


def install() -> None:
    atexit.register(let_gloo_settle)


def let_gloo_settle() -> None:
    deadline = time.monotonic() + _MOST_SECONDS
    # Twice, as a thread that waits for the GIL looks idle.
    for _ in range(2):
        time.sleep(0.005)
        while _gloo_is_busy() and time.monotonic() < deadline:
            time.sleep(0.005)


def _gloo_is_busy() -> bool:
    with contextlib.suppress(OSError):
        for thread in Path("/proc/self/task").iterdir():
            with contextlib.suppress(OSError):  # it has ended meanwhile
                if b"(pt_gloo_runloop) R" in (thread / "stat").read_bytes():
                    return True
    return False
