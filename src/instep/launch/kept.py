"""Makes real, once a training has ended, the few files that it may leave: downloads, bytecode, trackers' stores."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from instep.records.folders import TrainingFolder
from instep.records.guarding import Kept


def publish(files: TrainingFolder) -> list[str]:
    """Returns the files of trackers' stores that were left alone, as something else has changed them meanwhile."""
    began, left = files.plan.stat().st_mtime_ns, []
    for kept in {*Kept.announced(files), *_bytecode(files)}:
        top = files.written / kept.path.lstrip("/")
        for source in top.rglob("*") if top.is_dir() and not top.is_symlink() and not kept.modified_ns else [top]:
            target = "/" / source.relative_to(files.written)
            with contextlib.suppress(OSError):  # a folder that can't be written only costs another download
                if kept.modified_ns not in (None, source.lstat().st_mtime_ns) and not source.is_dir():
                    continue
                if not os.path.lexists(target):
                    _add(source, target)
                elif kept.updates and source.is_file() and not source.is_symlink():
                    _replace(source, target) if target.stat().st_mtime_ns < began else left.append(str(target))
    return left


def _bytecode(files: TrainingFolder) -> Iterator[Kept]:
    """That of installed packages is kept, or every training would compile them again. The rest is dropped."""
    for folder in list(files.written.rglob("__pycache__")):
        if {"site-packages", "dist-packages"} & set(folder.parts):
            yield from (Kept(f"/{file.relative_to(files.written)}") for file in folder.glob("*.pyc"))
        else:
            shutil.rmtree(folder, ignore_errors=True)


def _add(source: Path, target: Path) -> None:
    """The file appears whole, and never in place of another."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_symlink():
        target.symlink_to(source.readlink())
    elif source.is_dir():
        target.mkdir()
    elif source.is_file():
        try:
            os.link(source, target)
        except OSError:  # another file system
            with _draft(source, target) as draft:
                os.link(draft, target)


def _replace(source: Path, target: Path) -> None:
    with _draft(source, target) as draft:
        draft.replace(target)


@contextlib.contextmanager
def _draft(source: Path, target: Path) -> Iterator[Path]:
    draft = target.with_name(f".instep-{os.urandom(4).hex()}.part")
    try:
        shutil.copy2(source, draft)
        yield draft
    finally:
        draft.unlink(missing_ok=True)
