"""Finds every process that stems from one of ours, and ends it. Standard library only.

A supervisor adopts its orphans, so it finds them among its children. Should it be killed itself, its parent finds them
by a mark that they have all inherited.
"""

import contextlib
import ctypes
import os
import resource
import signal
import sys
import time
from collections.abc import Callable, Iterable

_PR_SET_CHILD_SUBREAPER = 36
# The mark is a random value of this limit, which Linux has ignored since 2.4. Unlike a variable, it survives an
# emptied environment and a changed process title.
_RLIMIT_LOCKS = 10


def adopt_orphans() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def end_own(leaders: Iterable[int]) -> None:
    """`leaders` are the children that this process started, each in a session of its own."""
    if sys.platform != "linux":
        for group in leaders:
            with contextlib.suppress(OSError):
                os.killpg(group, signal.SIGKILL)
        return
    # Each generation's orphans fall to us in turn. An unreaped child's id can't have gone to a stranger.
    while own := children():
        for child in own:
            os.kill(child, signal.SIGKILL)
        for child in own:
            os.waitpid(child, 0)


def children() -> list[int]:
    return _processes(lambda process: int(_status(process)[1]) == os.getpid())


def mark(child: int) -> int | None:
    """Call it before the child starts others."""
    if sys.platform != "linux" or resource.getrlimit(_RLIMIT_LOCKS)[1] != resource.RLIM_INFINITY:
        return None
    value = 1 << 61 | int.from_bytes(os.urandom(7))
    with contextlib.suppress(ProcessLookupError):
        resource.prlimit(child, _RLIMIT_LOCKS, (value, resource.RLIM_INFINITY))
    return value


def end_marked(value: int | None) -> None:
    def lives_with_the_mark(process: int) -> bool:
        if resource.prlimit(process, _RLIMIT_LOCKS)[0] != value:
            return False
        return _status(process)[0] != b"Z" or len(os.listdir(f"/proc/{process}/task")) > 1

    while value and (found := _processes(lives_with_the_mark)):
        for process in found:
            with contextlib.suppress(OSError):
                if lives_with_the_mark(process):
                    os.kill(process, signal.SIGKILL)
        time.sleep(0.01)


def _status(process: int) -> list[bytes]:
    """Its state, its parent, and so on."""
    with open(f"/proc/{process}/stat", "rb") as stat:
        return stat.read().rpartition(b")")[2].split()


def _processes(wanted: Callable[[int], bool]) -> list[int]:
    found = []
    for name in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError):
            if wanted(int(name)):
                found.append(int(name))
    return found
