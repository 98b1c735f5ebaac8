"""Copies of a training's files, as a kill just after a checkpoint would leave them. Standard library only."""

from __future__ import annotations

import contextlib
import os
import posix
import shutil
import stat
import time
from pathlib import Path

from instep.probe import checkpoints
from instep.records.folders import TrainingFolder
from instep.records.plan import Plan

_EVERY_SAVE_UP_TO = 8  # later on, only the 16th, 32nd and so on get a snapshot


def snapshot(files: TrainingFolder, turn: int) -> TrainingFolder:
    """Where the files are kept that a training would have left, had it been killed at that turn."""
    return TrainingFolder(files.work / f"snapshot-{turn}")


class Snapshots:
    """Kept by rank 0 of the unbroken run."""

    def __init__(self, plan: Plan, *, keras: bool = False) -> None:
        self._plan, self._keras = plan, keras
        self._known: dict[Path, tuple[int, int]] = {}
        self._saves = 0
        self._kept: list[int] = []

    def are_due(self) -> bool:
        """Whether a checkpoint was written since the last turn."""
        return not checkpoints.find(self._plan.files, keras=self._keras).items() <= self._known.items()

    def new_checkpoints(self, turn: int, step: int) -> list[str]:
        """Those written since the last turn, the largest first. No rank may write while they are copied."""
        files = self._plan.files
        before, self._known = self._known, checkpoints.find(files, keras=self._keras)
        new = [path for path, state in self._known.items() if before.get(path) != state]
        if not new or not turn:
            return []
        if step >= self._plan.snapshots_after:
            self._saves += 1
            if self._saves <= _EVERY_SAVE_UP_TO or self._saves.bit_count() == 1:
                _take(files, turn, keras=self._keras)
                self._kept.append(turn)
            if len(self._kept) > 3:  # the first and the last two stay
                shutil.rmtree(snapshot(files, self._kept.pop(1)).root)
        return [checkpoints.as_seen(files, path) for path in sorted(new, key=lambda path: -self._known[path][1])]


def _take(files: TrainingFolder, turn: int, *, keras: bool) -> None:
    copy = snapshot(files, turn)
    copy.root.mkdir()
    for source, target in ((files.written, copy.written), (files.removed, copy.removed)):
        for entry in checkpoints.walk(source):
            with contextlib.suppress(FileNotFoundError):  # a thread of the script's may remove files
                _copy(entry, target / Path(entry.path).relative_to(source))
    # Scripts find their latest checkpoint by `getctime`, which no copy keeps: put the newest ones in order again.
    for path, (changed, _) in list(checkpoints.find(copy, keras=keras).items())[-4:]:
        time.sleep(0.01)
        os.utime(path, ns=(changed, changed))


def _copy(entry: os.DirEntry[str], target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if entry.is_symlink():
        target.symlink_to(posix.readlink(entry.path))
    elif entry.is_dir():
        target.mkdir()
        with contextlib.suppress(OSError, AttributeError):  # the kernel's mark on a folder that replaced the user's
            os.setxattr(target, "user.overlay.opaque", posix.getxattr(entry.path, "user.overlay.opaque"))
    elif stat.S_ISCHR(entry.stat().st_mode):  # its mark for a removed file
        os.mknod(target, stat.S_IFCHR, 0)
    elif entry.is_file():
        with open(entry.path, "rb", opener=posix.open) as reader, target.open("wb") as writer:
            shutil.copyfileobj(reader, writer)
        target.chmod(entry.stat().st_mode)
        os.utime(target, ns=(entry.stat().st_atime_ns, entry.stat().st_mtime_ns))
