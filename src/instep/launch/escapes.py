"""Finds the writes that got past the overlay: those of shell commands, and of compiled code that it doesn't know."""

import collections
import contextlib
import os
from pathlib import Path

from instep.records import store
from instep.records.setups import Training

MOST_ENTRIES = 5000  # nearest first, so that a large data set costs little
_SHOWN = 5


def escaped_writes(training: Training) -> list[str]:
    """A line for the report if files in the working folder changed during the training; call it right afterwards."""
    root, since = training.setup.cwd.resolve(), training.files.plan.stat().st_mtime_ns
    names = sorted(
        str(path.relative_to(root))
        for path in _changed(root, since)
        if not training.files.as_written(path).exists()  # a download, which was kept on purpose
    )
    if not names:
        return []
    listed = ", ".join(names[:_SHOWN]) + (f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else "")
    return [
        f"Changed in {root} during the training, by another program or by a write that instep can't catch: {listed}."
    ]


def _changed(root: Path, since: int) -> list[Path]:
    ours = set()  # instep's own output may be redirected there
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):
            ours.add(os.fstat(descriptor).st_ino)
    folders, seen, home = collections.deque([str(root)]), 0, str(store.home())
    changed: list[Path] = []
    while folders:
        folder = folders.popleft()
        if folder == home or os.path.exists(os.path.join(folder, "pyvenv.cfg")):
            continue
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                if (seen := seen + 1) > MOST_ENTRIES:
                    return changed
                if entry.name.startswith((".", "__pycache__")):
                    continue
                if entry.is_dir(follow_symlinks=False):
                    folders.append(entry.path)
                elif entry.stat(follow_symlinks=False).st_ctime_ns > since and entry.inode() not in ours:
                    changed.append(Path(entry.path))
    return changed
