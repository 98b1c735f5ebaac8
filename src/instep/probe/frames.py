"""Tells the user's own frames from the libraries'."""

from __future__ import annotations

import functools
import linecache
import os
from collections.abc import Iterator
from types import FrameType

_LIBRARY_FOLDERS = (os.path.dirname(os.__file__), os.path.dirname(os.path.abspath(__file__)))


@functools.cache
def is_users(filename: str) -> bool:
    if filename.startswith("<") or filename.startswith(_LIBRARY_FOLDERS):
        return False
    # The ready suites are installed beside the libraries, and are training scripts all the same.
    return "-packages" + os.sep not in filename or f"instep{os.sep}configs" in filename


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def users_frames(frame: FrameType | None) -> list[FrameType]:
    return [outer for outer in outwards(frame) if is_users(outer.f_code.co_filename)]


def describe(filename: str, line: int) -> str:
    return f"{os.path.basename(filename)}:{line}: {linecache.getline(filename, line).strip()}"
