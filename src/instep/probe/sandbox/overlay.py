"""A copy-on-write view of the file system, in two layers.

The lower layer is the user's files, and is only ever read. The upper one is the training's `written` folder. A third
tree marks the lower paths that the training removed. All state is on disk, so every process sees the same view.
This module calls `posix`, as the functions of `os` lead back here.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import posix
import sys
from collections.abc import Iterable
from stat import S_IFDIR, S_IMODE, S_ISDIR, S_ISLNK, S_ISREG
from typing import Any, NamedTuple

from instep.records.folders import TrainingFolder

_KERNEL = ("/dev", "/proc", "/sys")
_MARK = "/.instep-removed"
_MOST_LINKS = 40  # as in Linux


class Place(NamedTuple):
    """What the view holds at one path."""

    path: str  # absolute, with no links in it; the root is ""
    upper: int = 0  # the mode in each layer, or 0 where there is nothing
    lower: int = 0
    marked: bool = False  # something at or under it may have been removed
    straight: bool = False  # writes go to the real file

    @property
    def mode(self) -> int:
        return self.upper or self.lower


def refusal(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def _mode(path: str) -> int:
    # Asking first is faster than an exception, and most look-ups find nothing.
    try:
        return posix.lstat(path).st_mode if posix.access(path, os.F_OK, follow_symlinks=False) else 0
    except OSError:
        return 0


def path_of(descriptor: int) -> str:
    if sys.platform == "darwin":
        import fcntl

        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).partition(b"\0")[0])
    return posix.readlink(f"/proc/self/fd/{descriptor}")


def make_folders(path: str) -> None:
    if path and not _mode(path):
        make_folders(path.rpartition("/")[0])
        with contextlib.suppress(FileExistsError):
            posix.mkdir(path)


def _copy(source: str, target: str, *, replace: bool = False) -> None:
    """Copies a file or link so that it appears whole. Unless `replace`, a target that came first stays."""
    draft = f"{target.rpartition('/')[0]}/.instep-{os.urandom(6).hex()}"
    status = posix.lstat(source)
    try:
        if S_ISLNK(status.st_mode):
            posix.symlink(posix.readlink(source), draft)
        else:
            with open(source, "rb", opener=posix.open) as reader, open(draft, "wb", opener=posix.open) as writer:
                while chunk := reader.read(1 << 20):
                    writer.write(chunk)
            posix.chmod(draft, S_IMODE(status.st_mode))
            posix.utime(draft, ns=(status.st_atime_ns, status.st_mtime_ns))
        if not replace:
            with contextlib.suppress(OSError):  # it exists by now, or this file system has no hard links
                posix.link(draft, target, follow_symlinks=False)
        if replace or not _mode(target):
            posix.rename(draft, target)
    finally:
        with contextlib.suppress(FileNotFoundError):
            posix.unlink(draft)


def _move(source: str, target: str) -> None:
    """Renames, also between file systems: the two paths that the script gave may well be on one."""
    try:
        posix.rename(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        if S_ISDIR(_mode(source)):
            make_folders(target)
            for name in posix.listdir(source):
                _move(f"{source}/{name}", f"{target}/{name}")
            posix.rmdir(source)
        else:
            _copy(source, target, replace=True)
            posix.unlink(source)


class Overlay:
    def __init__(self, files: TrainingFolder, straight: Iterable[str]) -> None:
        self._own = os.path.realpath(files.root)
        self._upper = os.path.realpath(files.written)
        self._removed = os.path.realpath(files.removed)
        self._straight = {self._own, *(os.path.realpath(folder) for folder in straight if folder)}
        self._folders: dict[str, int] = {}  # the lower layer's, which the training can't change
        self._settled = functools.lru_cache(1 << 16)(self._find_settled)  # loaders open millions of files

    def as_seen(self, real: str) -> str:
        """The path by which the training knows a real one."""
        inside = real == self._upper or real.startswith(self._upper + "/")
        return (real[len(self._upper) :] or "/") if inside else real

    def locate(self, name: Any, *, follow: bool = True, dir_fd: int | None = None, missing_ok: bool = False) -> Place:
        """Resolves a path as the kernel would if the view were real. Its last part need not exist."""
        path = os.fsdecode(name)
        if not path:
            raise refusal(errno.ENOENT)
        if path[0] != "/":
            path = f"{posix.getcwd() if dir_fd is None else path_of(dir_fd)}/{path}"
        path = self.as_seen(path)
        marked = posix.access(self._removed, os.F_OK)
        folder, _, last = path.rpartition("/")
        if not marked and last not in ("", ".", "..") and (parent := self._settled(folder)):
            place = self.child(parent, last)
            if not S_ISLNK(place.mode) and place.path not in _KERNEL:
                return place
        return self._walk(path, marked, follow=follow, missing_ok=missing_ok)

    def _find_settled(self, folder: str) -> Place | None:
        """One of the user's folders. Its path can't lead elsewhere until the training removes something."""
        try:
            posix.stat(folder)  # so it doesn't lead through anything that only the view holds
            place = self._walk(folder, False, follow=True, missing_ok=False)
        except OSError:
            return None
        return place._replace(upper=S_IFDIR) if S_ISDIR(place.lower) and not place.straight else None

    def _walk(self, path: str, marked: bool, *, follow: bool, missing_ok: bool) -> Place:
        root = Place("", _mode(self._upper), S_IFDIR, marked)
        trail, links = [root], 0
        if path.startswith(self._own + "/") and "/.." not in path:  # whatever became of the folders above it
            trail.append(Place(self._own, lower=root.lower, straight=True))
            path = path[len(self._own) :]
        parts = path.split("/")[::-1]
        while parts:
            part = parts.pop()
            if not part:
                continue
            if not S_ISDIR(trail[-1].mode) and not missing_ok:
                raise refusal(errno.ENOTDIR if trail[-1].mode else errno.ENOENT)
            if part in (".", ".."):
                if part == ".." and len(trail) > 1:
                    trail.pop()
                continue
            place = self.child(trail[-1], part)
            if place.path in _KERNEL:  # their links are no ordinary ones
                path = "/".join([place.path, *reversed(parts)])
                return Place(path, lower=_mode(path), straight=True)
            if place.path == self._upper:
                del trail[1:]
            elif S_ISLNK(place.mode) and (follow or parts):
                links += 1
                if links > _MOST_LINKS:
                    raise refusal(errno.ELOOP)
                target = posix.readlink(self.real(place))
                if target.startswith("/"):
                    del trail[1:]
                parts += target.split("/")[::-1]
            else:
                trail.append(place)
        return trail[-1]

    def child(self, parent: Place, name: str) -> Place:
        path = f"{parent.path}/{name}"
        if parent.straight or path in self._straight:
            return Place(path, 0, _mode(path), False, True)
        marked = parent.marked and posix.access(self._removed + path, os.F_OK)
        lower = 0
        if S_ISDIR(parent.lower) and not (marked and posix.access(self._removed + path + _MARK, os.F_OK)):
            lower = self._folders.get(path) or _mode(path)
            if S_ISDIR(lower):
                self._folders[path] = lower
        return Place(path, _mode(self._upper + path) if parent.upper else 0, lower, marked)

    def real(self, place: Place) -> str:
        """Where to read. A folder that is in both layers is the user's."""
        if place.straight or (place.lower and (not place.upper or S_ISDIR(place.upper))):
            return place.path or "/"
        return self._upper + place.path

    def names(self, folder: Place) -> list[str]:
        if not S_ISDIR(folder.mode) or folder.straight:
            return posix.listdir(self.real(folder))
        names = posix.listdir(folder.path or "/") if folder.lower else []
        if folder.marked:
            names = [name for name in names if self.child(folder, name).mode]
        return list(dict.fromkeys(names + posix.listdir(self._upper + folder.path))) if folder.upper else names

    def writable(self, place: Place, *, keep: bool = True) -> str:
        """Where to write. With `keep`, the user's file is copied there first."""
        if place.straight:
            return place.path
        if place.lower and not place.upper and not any(kind(place.lower) for kind in (S_ISREG, S_ISDIR, S_ISLNK)):
            return place.path  # a pipe or a socket holds nothing to lose
        target = self._upper + place.path
        if not place.upper:
            make_folders(target if S_ISDIR(place.lower) else target.rpartition("/")[0])
            if keep and place.lower and not S_ISDIR(place.lower):
                _copy(place.path, target)
        return target

    def whole(self, place: Place) -> str:
        """Copies a file, or a folder with all that is in it, to the upper layer."""
        if S_ISDIR(place.lower) and not place.straight:
            for name in self.names(place):
                self.whole(self.child(place, name))
        return self.writable(place)

    def hide(self, place: Place) -> None:
        if place.lower and not place.straight:
            make_folders(self._removed + place.path + _MARK)

    def remove(self, place: Place, *, folder: bool) -> None:
        if not place.straight:
            if not place.mode:
                raise refusal(errno.ENOENT)
            if S_ISDIR(place.mode) != folder:
                raise refusal(errno.ENOTDIR if folder else errno.EISDIR)
            if folder and self.names(place):
                raise refusal(errno.ENOTEMPTY)
            self.hide(place)
        if place.straight or place.upper:
            (posix.rmdir if folder else posix.unlink)(place.path if place.straight else self._upper + place.path)

    def rename(self, source: Place, target: Place) -> None:
        if not source.mode:
            raise refusal(errno.ENOENT)
        if source.path == target.path:
            return
        if target.path.startswith(source.path + "/"):
            raise refusal(errno.EINVAL)
        if target.mode and S_ISDIR(source.mode) != S_ISDIR(target.mode):
            raise refusal(errno.ENOTDIR if S_ISDIR(source.mode) else errno.EISDIR)
        if S_ISDIR(target.mode) and self.names(target):
            raise refusal(errno.ENOTEMPTY)
        moved = self.whole(source)
        if moved == source.path and not source.straight:  # the user's pipe or socket
            raise refusal(errno.EPERM)
        self.hide(source)
        _move(moved, self.writable(target._replace(lower=0)))
        self.hide(target)

    # For code that opens files by itself: each of these turns the script's path into a real one.

    def to_read(self, name: str) -> str:
        """A folder that has parts in both layers is copied together."""
        place = self.locate(name, missing_ok=True)
        if S_ISDIR(place.mode) and (place.upper or place.marked):
            return self.whole(place)
        return self.real(place)

    def to_replace(self, name: str) -> str:
        return self.writable(self.locate(name), keep=False)

    def to_change(self, name: str) -> str:
        return self.writable(self.locate(name))

    def to_fill(self, name: str) -> str:
        """A folder to write into, which is made if need be."""
        os.makedirs(name, exist_ok=True)
        return self.writable(self.locate(name))
