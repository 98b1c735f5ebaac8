"""Leads `open` and the file functions of `os` through the overlay. pathlib, shutil, glob and the rest build on them."""

from __future__ import annotations

import abc
import errno
import functools
import io
import os
import posix
import sys
from collections.abc import Callable, Iterator
from stat import S_ISDIR, S_ISLNK, S_ISREG
from typing import Any

from instep.probe.sandbox.overlay import Overlay, Place, path_of, refusal

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_READERS = ["stat", "access", "statvfs", "getxattr", "listxattr", "pathconf"]
_CHANGERS = ["chmod", "chown", "utime", "truncate", "setxattr", "removexattr", "chflags", "fchmod", "fchown"]
_MAKERS = ["mkdir", "mkfifo", "mknod"]


class _Call:
    """Takes a built-in function's place. Like one, it doesn't become a method when a class holds it."""

    def __init__(self, original: Any, around: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original)
        self.__module__ = "os" if original.__module__ == "posix" else "builtins"
        self._original, self._around = original, around

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._around(self._original, *args, **kwargs)
        except InterruptedError:  # by a signal, while it waited for the supervisor's answer
            return self(*args, **kwargs)
        except OSError as error:
            if args and error.errno and not isinstance(args[0], int):
                error.filename = os.fspath(args[0]) if args[0] is not None else None
            raise

    def __reduce__(self) -> str:
        return str(self._original.__name__)


class _Entry:
    """An `os.DirEntry` of the merged view."""

    def __init__(self, folder: Any, name: Any, place: Place) -> None:
        self.name = name
        self.path = name if isinstance(folder, int) else os.path.join(folder, name)
        self._place = place

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._place.path, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_symlink(self) -> bool:
        return S_ISLNK(self._place.mode)

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self._place.path) if follow_symlinks and self.is_symlink() else S_ISDIR(self._place.mode)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self._place.path) if follow_symlinks and self.is_symlink() else S_ISREG(self._place.mode)


class _Listing:
    def __init__(self, entries: list[_Entry]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Iterator[_Entry]:
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __enter__(self) -> _Listing:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())


class Calls:
    """Each method gets the original function, then the script's arguments under the names that `os` gives them."""

    def __init__(self, overlay: Overlay) -> None:
        self.overlay = overlay

    def read(self, call: Any, path: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any) -> Any:
        if isinstance(path, int):
            return call(path, *args, **kwargs)
        follow = kwargs.get("follow_symlinks", call is not posix.lstat)
        try:
            place = self.overlay.locate(path, follow=follow, dir_fd=dir_fd)
        except OSError:
            if call is posix.access:
                return False
            raise
        return call(self.overlay.real(place), *args, **kwargs)

    def readlink(self, call: Any, path: Any, *, dir_fd: int | None = None) -> Any:
        return _like(path, call(self.overlay.real(self.overlay.locate(path, follow=False, dir_fd=dir_fd))))

    def change(self, call: Any, path: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any) -> Any:
        if isinstance(path, int):  # a descriptor that was opened for reading may be of the user's file
            real = path_of(path)
            if self.overlay.as_seen(real) != real or not real.startswith("/") or not posix.access(real, os.F_OK):
                return call(path, *args, **kwargs)
            path, call = real, getattr(posix, call.__name__.removeprefix("f"))
        follow = kwargs.get("follow_symlinks", not call.__name__.startswith("l"))
        return call(self.overlay.writable(self.overlay.locate(path, follow=follow, dir_fd=dir_fd)), *args, **kwargs)

    def _new(self, path: Any, dir_fd: int | None) -> str:
        place = self.overlay.locate(path, follow=False, dir_fd=dir_fd)
        if place.mode:
            raise refusal(errno.EEXIST)
        return self.overlay.writable(place)

    def make(self, call: Any, path: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any) -> None:
        call(self._new(path, dir_fd), *args, **kwargs)

    def symlink(self, call: Any, src: Any, dst: Any, target_is_directory: bool = False, *, dir_fd: Any = None) -> None:
        call(src, self._new(dst, dir_fd))

    def link(
        self, call: Any, src: Any, dst: Any, *, src_dir_fd: Any = None, dst_dir_fd: Any = None, **how: Any
    ) -> None:
        source = self.overlay.locate(src, follow=how.get("follow_symlinks", True), dir_fd=src_dir_fd)
        call(self.overlay.writable(source), self._new(dst, dst_dir_fd), **how)

    def remove(self, call: Any, path: Any, *, dir_fd: int | None = None) -> None:
        self.overlay.remove(self.overlay.locate(path, follow=False, dir_fd=dir_fd), folder=call is posix.rmdir)

    def rename(self, _: Any, src: Any, dst: Any, *, src_dir_fd: Any = None, dst_dir_fd: Any = None) -> None:
        source = self.overlay.locate(src, follow=False, dir_fd=src_dir_fd)
        self.overlay.rename(source, self.overlay.locate(dst, follow=False, dir_fd=dst_dir_fd))

    def open(self, call: Any, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> Any:
        exclusive = flags & os.O_CREAT and flags & os.O_EXCL
        place = self.overlay.locate(path, follow=not (exclusive or flags & os.O_NOFOLLOW), dir_fd=dir_fd)
        if not flags & _WRITING or not (place.mode or flags & os.O_CREAT):
            return call(self.overlay.real(place), flags, mode)
        if exclusive and place.mode:
            raise refusal(errno.EEXIST)
        emptied = bool(flags & os.O_TRUNC) and S_ISREG(place.mode)
        return call(self.overlay.writable(place, keep=not emptied), flags | (os.O_CREAT if emptied else 0), mode)

    def opener(self, path: Any, flags: int) -> Any:
        return self.open(posix.open, path, flags, 0o666)

    def open_file(self, call: Any, file: Any, *args: Any, **kwargs: Any) -> Any:
        # An opener leaves the file's `name` as the script gave it. The script's own opener calls `os.open`.
        if len(args) < 7 and kwargs.get("opener") is None:
            kwargs["opener"] = self.opener
        return call(file, *args, **kwargs)

    def _folder(self, path: Any) -> Place:
        return self.overlay.locate(path_of(path) if isinstance(path, int) else "." if path is None else path)

    def listdir(self, _: Any, path: Any = None) -> list[Any]:
        names = self.overlay.names(self._folder(path))
        return [os.fsencode(name) for name in names] if isinstance(path, bytes) else names

    def scandir(self, call: Any, path: Any = None) -> Any:
        path = "." if path is None else path
        folder = self._folder(path)
        if folder.lower and not folder.upper and not folder.marked and _leads_to(path, folder.path or "/"):
            return call(path)
        names = self.overlay.names(folder)
        return _Listing([_Entry(path, _like(path, name), self.overlay.child(folder, name)) for name in names])

    def chdir(self, call: Any, path: Any) -> None:
        call(path if isinstance(path, int) else self.overlay.real(self.overlay.locate(path)))

    def getcwd(self, call: Any) -> Any:
        real = call()
        return _like(real, self.overlay.as_seen(os.fsdecode(real)))


def _like(model: Any, path: str) -> Any:
    return os.fsencode(path) if isinstance(model, bytes) else path


def _leads_to(path: Any, real: str) -> bool:
    try:
        return os.path.samestat(posix.stat(path), posix.stat(real))
    except OSError:
        return False


def _raw_file_class(calls: Calls) -> type:
    original = io.FileIO

    class Kind(abc.ABCMeta):
        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, original) if cls is FileIO else super().__instancecheck__(instance)

    class FileIO(io.FileIO, metaclass=Kind):
        def __init__(self, file: Any, mode: str = "r", closefd: bool = True, opener: Any = None) -> None:
            super().__init__(file, mode, closefd, opener or calls.opener)

    return FileIO


def install(overlay: Overlay) -> None:
    calls = Calls(overlay)
    arounds: dict[str, Callable[..., Any]] = {
        **dict.fromkeys([*_READERS, "lstat"], calls.read),
        **dict.fromkeys([*_CHANGERS, "lchmod", "lchown", "lchflags"], calls.change),
        **dict.fromkeys(_MAKERS, calls.make),
        **dict.fromkeys(["remove", "unlink", "rmdir"], calls.remove),
        **dict.fromkeys(["rename", "replace"], calls.rename),
        **dict.fromkeys(["getcwd", "getcwdb"], calls.getcwd),
        **{
            name: getattr(calls, name)
            for name in ("readlink", "symlink", "link", "open", "listdir", "scandir", "chdir")
        },
    }
    originals = {getattr(posix, name): around for name, around in arounds.items() if hasattr(posix, name)}
    replace_everywhere({**originals, io.open: calls.open_file})
    io.FileIO = _raw_file_class(calls)  # type: ignore[misc,assignment]


def replace_everywhere(originals: dict[Any, Callable[..., Any]]) -> None:
    """Each built-in function gives way to `around(original, *args, **kwargs)`."""
    replacements = {id(original): _Call(original, around) for original, around in originals.items()}
    for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
        able.update([replacements[id(original)] for original in able if id(original) in replacements])
    # Modules that are already loaded may hold the originals under names of their own, and so may pathlib's classes.
    holders: list[Any] = [module for name, module in sys.modules.items() if name not in ("posix", "_io")]
    for name in ("pathlib", "glob"):
        classes = getattr(sys.modules.get(name), "__dict__", {}).values()
        holders += [held for held in classes if isinstance(held, type) and held.__module__.startswith(name)]
    for holder in holders:
        for name, held in list(getattr(holder, "__dict__", {}).items()):
            if replacement := replacements.get(id(held.__func__ if type(held) is staticmethod else held)):
                setattr(holder, name, replacement)
