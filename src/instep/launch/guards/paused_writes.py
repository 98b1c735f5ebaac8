"""Answers the writes that Landlock is about to refuse: those that Python's overlay did not redirect.

A program's, such as a shell's `> log.txt`, are made in the overlay. Those of compiled code inside Python are refused
and noted: it would go on to read the file, and find the user's.
"""

import ctypes
import errno
import os
import posix
from stat import S_ISDIR, S_ISFIFO

from instep.launch.guards.kernel import within
from instep.launch.guards.seccomp import Call
from instep.probe.sandbox.calls import Calls
from instep.probe.sandbox.overlay import Overlay
from instep.records.folders import TrainingFolder

_AT_FDCWD, _AT_REMOVEDIR = -100, 0x200
_MOST_NOTED = 1000
# For each path of a call, the places of its folder's descriptor and of its name among the arguments.
PATHS: dict[str, list[tuple[int | None, int]]] = {
    **{
        name: [(None, 0)]
        for name in ("open", "creat", "mkdir", "unlink", "rmdir", "truncate", "chmod", "chown", "lchown")
    },
    **{name: [(0, 1)] for name in ("openat", "mkdirat", "unlinkat", "fchmodat", "fchownat", "utimensat")},
    **{name: [(None, 0), (None, 1)] for name in ("rename", "link")},
    **{name: [(0, 1), (2, 3)] for name in ("renameat", "renameat2", "linkat")},
    "symlink": [(None, 1)],
    "symlinkat": [(1, 2)],
}
_FOLLOW_LINKS = ("open", "openat", "creat", "truncate", "chmod", "fchmodat", "chown")


class PausedWrites:
    def __init__(self, files: TrainingFolder, writable: list[str]) -> None:
        self._files, self._own = files, os.path.realpath(files.root)
        self._overlay = Overlay(files, writable)
        self._calls = Calls(self._overlay)
        self._noted: set[str] = set()

    def result(self, call: Call) -> int | None:
        if not call.arguments[PATHS[call.name][0][1]]:  # a call on a descriptor
            return None
        asked = [_absolute(call, *place) for place in PATHS[call.name]]
        others = [path for path in asked if not within(os.path.normpath(path), self._own)]
        if not others:
            return None
        try:
            places = [self._overlay.locate(path, follow=call.name in _FOLLOW_LINKS) for path in others]
            if all(place.straight or S_ISFIFO(place.mode) for place in places):
                return None
            in_python = os.path.basename(os.readlink(f"/proc/{call.thread}/exe")).startswith("python")
            if in_python and "/__pycache__" not in asked[0]:
                if call.name.startswith("mkdir") and places[0].mode:
                    return -errno.EEXIST
                if call.name.startswith(("unlink", "rmdir")) and not places[0].mode:
                    return -errno.ENOENT
                self._note(next(place.path for place in reversed(places) if not place.straight))
                return -errno.EACCES
            return self._redirect(call, asked, real_folders=not in_python)
        except OSError as error:
            return -(error.errno or errno.EIO)

    def _redirect(self, call: Call, paths: list[str], *, real_folders: bool) -> int:
        path, rest = paths[0], call.arguments[PATHS[call.name][-1][1] + 1 :]
        match call.name:
            case "open" | "openat" | "creat":
                flags, mode = (os.O_WRONLY | os.O_CREAT | os.O_TRUNC, rest[0]) if call.name == "creat" else rest[:2]
                descriptor = self._calls.open(posix.open, path, flags & 0x7FFFFFFF, mode & 0o7777)
                try:
                    return call.lend(descriptor, flags)
                finally:
                    os.close(descriptor)
            case "mkdir" | "mkdirat":
                place = self._overlay.locate(path, follow=False)
                # For real as well, as the program may go on to `cd` there. An empty folder harms nothing.
                if real_folders and (not place.mode or S_ISDIR(place.mode)) and not os.path.lexists(place.path):
                    os.makedirs(place.path)
                if not place.mode:
                    os.makedirs(self._overlay.writable(place), exist_ok=True)
                elif not S_ISDIR(place.mode) or self._overlay.names(place):  # or an earlier training made it
                    return -errno.EEXIST
            case "unlink" | "rmdir" | "unlinkat":
                folder = call.name == "rmdir" or (call.name == "unlinkat" and bool(rest[0] & _AT_REMOVEDIR))
                self._overlay.remove(self._overlay.locate(path, follow=False), folder=folder)
            case "rename" | "renameat" | "renameat2":
                if call.name == "renameat2" and rest[0] & 0xFFFFFFFF:
                    return -errno.EINVAL  # programs then try a plain one
                self._calls.rename(None, *paths)
            case "link" | "linkat":
                self._calls.link(posix.link, *paths)
            case "symlink" | "symlinkat":
                self._calls.symlink(posix.symlink, call.text(0), path)
            case "truncate":
                self._calls.change(posix.truncate, path, rest[0])
            case "chmod" | "fchmodat":
                self._calls.change(posix.chmod, path, rest[0] & 0o7777)
        return 0  # owners and times are left as they are

    def _note(self, path: str) -> None:
        if path not in self._noted and len(self._noted) < _MOST_NOTED:
            self._noted.add(path)
            with self._files.refused.open("ab") as notes:
                notes.write(os.fsencode(path) + b"\0")


def _absolute(call: Call, folder_place: int | None, name_place: int) -> str:
    name = call.text(name_place)
    if name.startswith("/"):
        return name
    folder = _AT_FDCWD if folder_place is None else ctypes.c_int(call.arguments[folder_place]).value
    return os.path.join(os.readlink(f"/proc/{call.thread}/{'cwd' if folder == _AT_FDCWD else f'fd/{folder}'}"), name)
