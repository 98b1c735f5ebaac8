"""Tells the user's own frames from the libraries'."""

from __future__ import annotations

import functools
import linecache
import os
from collections.abc import Iterator
from types import FrameType

from instep.records.computation import Line

PROBE_FOLDER = os.path.dirname(os.path.abspath(__file__))
_LIBRARY_FOLDERS = (os.path.dirname(os.__file__), PROBE_FOLDER, os.path.join(os.path.dirname(PROBE_FOLDER), "library"))


@functools.cache
def is_users(filename: str) -> bool:
    if filename.startswith("<") or filename.startswith(_LIBRARY_FOLDERS):
        return False
    # The ready suites are installed beside the libraries, and are training scripts all the same.
    return "-packages" + os.sep not in filename or f"instep{os.sep}configs" in filename


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    """As far as the main module's. What lies beyond differs between a cold start and a warm one."""
    while frame is not None:
        yield frame
        is_main = frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__"
        frame = None if is_main else frame.f_back


def users_frames(frame: FrameType | None) -> list[FrameType]:
    return [outer for outer in outwards(frame) if is_users(outer.f_code.co_filename)]


def line_of(frame: FrameType) -> Line:
    return Line(os.path.abspath(frame.f_code.co_filename), frame.f_lineno or 0)


def describe(filename: str, line: int) -> str:
    return f"{os.path.basename(filename)}:{line}: {linecache.getline(filename, line).strip()}"


def position(frame: FrameType | None) -> str:
    """The user's innermost line, and the lines that called it."""
    own = users_frames(frame) or list(outwards(frame))[:1]
    return "\n    called from ".join(describe(outer.f_code.co_filename, outer.f_lineno) for outer in own[:3])
