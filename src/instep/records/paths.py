"""Paths as users type them."""

import os
from pathlib import Path

from instep.errors import InputError


def user_path(typed: str | os.PathLike[str], folder: Path = Path()) -> Path:
    """The path from `folder`, with a leading ~ or ~user spelled out. A file may itself be named ~something."""
    text = os.fspath(typed)
    if "\0" in text:
        raise InputError(f"The path {text!r} holds a NUL character, which no path can. Take it out.")
    expanded = os.path.expanduser(text)
    start = expanded.partition(os.sep)[0]
    if start.startswith("~") and not os.path.lexists(folder / start):
        problem = f"there is no user {start[1:]}" if start[1:] else "HOME is not set"
        raise InputError(f"Can't find {text}: {problem}. Correct it, or give the whole path.")
    return folder / expanded
