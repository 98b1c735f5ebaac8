"""Replaces several files together: all of them or none, even if the process is killed.

No system call renames two files. So a second process knows the renames, and settles them when this one is done or
dead: it carries them out if all drafts were whole by then, and else removes the drafts. It runs this file, with the
standard library alone.
"""

import json
import os
import shutil
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

_COMMIT = b"commit\n"


def replace_together(contents: Mapping[Path, bytes], remove: Iterable[Path] = ()) -> None:
    """The files get their names in the order given, and `remove` goes last. The paths must hold no links."""
    import subprocess

    renames = [(str(_draft_of(path)), str(path)) for path in contents]
    obsolete = [str(path) for path in remove]
    # In a session of its own, which a signal to our process group doesn't reach.
    command = [sys.executable, "-I", "-S", __file__]
    committed = False
    try:
        with subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, start_new_session=True) as second:

            def tell(line: bytes) -> None:
                with suppress(BrokenPipeError):  # it was killed, which leaves the settling to us
                    while line and second.stdin:
                        line = line[second.stdin.write(line) :]

            tell(json.dumps([renames, obsolete]).encode() + b"\n")
            for (draft, path), content in zip(renames, contents.values(), strict=True):
                _write_draft(draft, path, content)
            committed = True
            tell(_COMMIT)
    finally:
        _settle(renames, obsolete, committed=committed)


def _draft_of(path: Path) -> Path:
    """In the nearest folder that exists, so that giving up leaves no new folder."""
    return next(folder for folder in path.parents if folder.exists()) / f".instep-{os.urandom(6).hex()}.part"


def _write_draft(draft: str, path: str, content: bytes) -> None:
    with open(draft, "xb") as file:
        with suppress(FileNotFoundError):
            shutil.copymode(path, draft)
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _settle(renames: list[tuple[str, str]], obsolete: list[str], *, committed: bool) -> None:
    """Does whatever is still to do, so it may run twice."""
    left = [(draft, path) for draft, path in renames if os.path.lexists(draft)]
    if committed:
        for _, path in left:
            os.makedirs(os.path.dirname(path), exist_ok=True)
        for draft, path in left:
            os.replace(draft, path)
    for path in obsolete if committed else [draft for draft, _ in left]:
        with suppress(FileNotFoundError):
            os.unlink(path)


if __name__ == "__main__":
    orders, whole, decision = sys.stdin.buffer.read().partition(b"\n")
    with suppress(OSError):  # the first process meets it too, and reports it
        if whole:
            _settle(*json.loads(orders), committed=decision == _COMMIT)
