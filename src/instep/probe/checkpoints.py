"""The checkpoints among a training's files, and what the checks of checkpoints record. Standard library only."""

from __future__ import annotations

import contextlib
import json
import os
import posix
import shutil
import stat
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from instep.records.folders import TrainingFolder

Sketches = dict[str, list[float]]


@dataclass
class Turn:
    """One call of an optimizer on one rank, in a run of the check `resume`."""

    step: int
    first: bool  # of this optimizer, in this process
    lr: list[float]
    schedulers: list[int]  # how far each has counted
    generators: int  # a fingerprint of the global random state
    inputs: list[int] = field(default_factory=list)  # a fingerprint for each forward pass
    indices: list[int] = field(default_factory=list)  # likewise, of the indices last delivered by a loader
    labels: list[int] = field(default_factory=list)  # of the integer tensors in those batches
    drew: bool = False  # a forward pass drew random numbers
    saved: list[str] = field(default_factory=list)  # checkpoints written since the last turn, the largest first
    # As the optimizer found them. Only in the first turns of a run, and after each checkpoint.
    weights: Sketches = field(default_factory=dict)
    buffers: Sketches = field(default_factory=dict)
    optimizer: Sketches = field(default_factory=dict)


@dataclass
class Prediction:
    """A model's output for one batch in evaluation mode, in a run of the check `reload`."""

    model: int  # in the order of their first calls
    name: str
    step: int
    weights: list[float] = field(default_factory=list)  # one sketch of all trained tensors
    outputs: list[float] = field(default_factory=list)
    error: str = ""
    # Of a model that was loaded from a checkpoint.
    file: str = ""
    missing: list[str] = field(default_factory=list)
    rounded: bool = False  # the file holds it in lower precision
    wrapped: bool = False  # under the names that DDP or torch.compile gives its tensors


def append(files: TrainingFolder, rank: int, record: Turn | Prediction) -> None:
    with files.data("restart", rank, 0).open("a", encoding="utf-8") as file:
        file.write(json.dumps(vars(record)) + "\n")


def read(files: TrainingFolder, rank: int, kind: Any) -> list[Any]:
    path = files.data("restart", rank, 0)
    return [kind(**json.loads(line)) for line in path.read_text("utf-8").split("\n")[:-1]] if path.exists() else []


def find(files: TrainingFolder) -> dict[Path, tuple[int, int]]:
    """Each checkpoint's time and size, the newest last. They are known by content, whoever wrote them and how."""
    found = {}
    for entry in (*_walk(files.written), *_walk(files.output)):
        with contextlib.suppress(OSError):  # it was removed meanwhile
            if entry.is_file(follow_symlinks=False) and _is_checkpoint(entry.path):
                found[Path(entry.path)] = (entry.stat().st_mtime_ns, entry.stat().st_size)
    return dict(sorted(found.items(), key=lambda item: item[1]))


def _walk(folder: Path | str) -> Iterator[os.DirEntry[str]]:
    """Through `posix`: to the functions of `os` in a training, its `written` folder is the whole file system."""
    with contextlib.suppress(FileNotFoundError):
        for entry in list(posix.scandir(folder)):
            yield entry
            if entry.is_dir(follow_symlinks=False):
                yield from _walk(entry.path)


def _is_checkpoint(path: str) -> bool:
    with open(path, "rb", opener=posix.open) as file:
        start = file.read(9)
    is_safetensors = start[4:] == b"\0\0\0\0{"
    return is_safetensors or start.startswith((b"PK\3\4", b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5"))


def as_seen(files: TrainingFolder, path: Path) -> str:
    """The path to which the training believes that it wrote."""
    return f"/{path.relative_to(files.written)}" if path.is_relative_to(files.written) else str(path)


def snapshot(files: TrainingFolder, turn: int) -> TrainingFolder:
    """Where the files are kept that a training would have left, had it been killed at that turn."""
    return TrainingFolder(files.work / f"snapshot-{turn}")


def take_snapshot(files: TrainingFolder, turn: int) -> None:
    copy = snapshot(files, turn)
    copy.root.mkdir()
    for source, target in ((files.written, copy.written), (files.removed, copy.removed)):
        for entry in _walk(source):
            with contextlib.suppress(FileNotFoundError):  # a thread of the script's may remove files
                _copy(entry, target / Path(entry.path).relative_to(source))
    # Scripts find their latest checkpoint by `getctime`, which no copy keeps: put the newest ones in order again.
    for path, (changed, _) in list(find(copy).items())[-4:]:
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
