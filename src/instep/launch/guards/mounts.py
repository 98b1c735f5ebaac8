"""A mount namespace in which every folder is an overlay, whose changes go to the training's `written` folder."""

import contextlib
import os
import re
import shutil
import stat
import struct
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from instep.launch.guards.kernel import Unavailable, call, within
from instep.records.folders import TrainingFolder

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_BIND, _MOVE, _RECURSIVE, _UNBINDABLE, _PRIVATE = 0x1000, 0x2000, 0x4000, 1 << 17, 1 << 18
_MOUNT_SETATTR, _AT_FDCWD, _AT_RECURSIVE, _READ_ONLY = 442, -100, 0x8000, 1
_KERNEL = ("/dev", "/proc", "/sys")
_MOST_OVERLAYS = 400
_MOST_COPIED_BYTES = 1 << 20


def drawback(project: str) -> str | None:
    """Why some writes to the project's folder would fail under this guard."""
    status = os.stat(project)
    if os.geteuid() and (status.st_uid, status.st_gid) != (os.geteuid(), os.getegid()):
        return f"{project} belongs to another user or group, whose files an overlay can't copy"
    if inner := next((point for point in _mount_points() if point != project and within(point, project)), None):
        return f"{inner} is mounted inside the working folder"
    return None


def enter(files: TrainingFolder, writable: Iterable[str], named: Iterable[str]) -> list[str]:
    """Moves this process into the view, and returns the paths that are read-only in it.

    `named` are paths that the training is likely to write to, its working folder first.
    """
    points = _mount_points()
    for point, kind in points.items():
        if kind == "autofs" and not any(within(point, folder) for folder in (*_KERNEL, "/boot", "/efi")):
            raise Unavailable(f"{point} is mounted on demand, which an overlay doesn't follow")
    try:
        _unshare()
    except OSError as error:
        raise Unavailable(f"user namespaces are forbidden ({error.strerror})") from None
    project, *_ = named = list(named)
    view = _View(files, [point for point in points if not any(within(point, folder) for folder in _KERNEL)])
    try:
        view.prepare(named)
        root = view.of("/")
        _mount(None, str(view.stage), _UNBINDABLE)  # or the training's folder would bring the whole view along
        for path in (*writable, *_sockets()):
            view.pass_through(os.path.realpath(path), root)
        os.chdir(root)
        _mount(".", "/", _MOVE)
        os.chroot(".")
    except OSError as error:
        raise Unavailable(f"no overlay can be mounted that writes to {files.root} ({error.strerror})") from None
    if any(within(project, path) for path in view.read_only):
        raise Unavailable(f"no overlay can be mounted on {project}")
    return view.read_only


def _unshare() -> None:
    try:
        call("unshare", _NEW_MOUNTS)  # root needs no user namespace, and in one would lose others' files
    except PermissionError:
        user, group = os.geteuid(), os.getegid()
        call("unshare", _NEW_USERS | _NEW_MOUNTS)
        for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
            Path("/proc/self", name).write_text(text)
    _mount(None, "/", _RECURSIVE | _PRIVATE)


def _mount(source: str | None, target: str, flags: int, kind: str | None = None, options: str | None = None) -> None:
    call("mount", source, target, kind, flags, options)


def _mount_points() -> dict[str, str]:
    """Each with its type of file system."""
    points = {}
    for line in os.fsdecode(Path("/proc/self/mountinfo").read_bytes()).split("\n")[:-1]:
        point = re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), line.split(" ")[4])
        points[point] = line.partition(" - ")[2].split(" ")[0]
    return points


def _sockets() -> list[str]:
    """No connection passes an overlay, and services such as name look-up and ssh-agent listen on files."""
    with contextlib.suppress(OSError):
        lines = os.fsdecode(Path("/proc/net/unix").read_bytes()).split("\n")
        paths = {fields[7] for line in lines if len(fields := line.split(None, 7)) == 8 and fields[7].startswith("/")}
        return sorted(path for path in paths if os.access(path, os.W_OK) and Path(path).is_socket())
    return []


@dataclass
class _View:
    files: TrainingFolder
    points: list[str]
    read_only: list[str] = field(default_factory=list)
    _places: int = 0

    @property
    def stage(self) -> Path:
        return self.files.work / "stage"

    def prepare(self, named: list[str]) -> None:
        self.stage.mkdir(exist_ok=True)
        _mount("tmpfs", str(self.stage), 0, "tmpfs")
        # In a user namespace an overlay can't copy another user's folder, such as a team's above the project.
        for path in filter(os.path.isabs, named):
            for folder in reversed([real := Path(os.path.realpath(path)), *real.parents]):
                if os.path.isdir(folder) and not within(str(folder), str(self.files.root)):
                    self._upper(str(folder))

    def of(self, path: str) -> str:
        """Mounts the view of a file or folder somewhere on the stage."""
        if path in _KERNEL:
            return self._bound(path)
        try:
            if os.path.isdir(path) and any(point != path and within(point, path) for point in self.points):
                return self._in_parts(path)
            if os.statvfs(path).f_flag & os.ST_RDONLY or not (os.path.isdir(path) or os.path.isfile(path)):
                return self._bound(path)
            if os.path.isdir(path):
                return self._overlay(path, path)
        except OSError:
            if path == "/":
                raise
        self.read_only.append(path)
        place = self._bound(path)
        call("syscall", _MOUNT_SETATTR, _AT_FDCWD, place, _AT_RECURSIVE, struct.pack("4Q", _READ_ONLY, 0, 0, 0), 32)
        return place

    def pass_through(self, path: str, root: str) -> None:
        if os.path.exists(root + path):
            _mount(path, root + path, _BIND | _RECURSIVE)

    def _in_parts(self, folder: str) -> str:
        """A folder with mounts inside can't be an overlay's lower layer. A copy of its top level stands in."""
        outline, parts = Path(self._new_place()), {}
        for entry in list(os.scandir(folder)):
            copy = outline / entry.name
            with contextlib.suppress(FileNotFoundError, PermissionError):  # it is gone, or none of ours
                status = entry.stat(follow_symlinks=False)
                if entry.is_symlink() or (stat.S_ISREG(status.st_mode) and status.st_size <= _MOST_COPIED_BYTES):
                    shutil.copy2(entry.path, copy, follow_symlinks=False)
                else:
                    parts[entry.name] = self.of(entry.path)
                    copy.mkdir() if entry.is_dir() else copy.touch()
        place = self._overlay(folder, str(outline))  # after its parts, as its upper layer holds theirs
        for name, part in parts.items():
            with contextlib.suppress(FileNotFoundError):  # removed by the training that this one restarts
                _mount(part, f"{place}/{name}", _MOVE)
        return place

    def _overlay(self, folder: str, lower: str) -> str:
        place = self._new_place()
        scratch = self.files.work / "overlay" / os.path.basename(place)
        scratch.mkdir(parents=True)
        # By descriptor, as a comma or colon in a path would end its option.
        layers = [os.open(path, os.O_PATH) for path in (lower, self._upper(folder), scratch)]
        try:
            # volatile: or its end would wait for the whole disk to be written out.
            options = "lowerdir={},upperdir={},workdir={},userxattr,volatile"
            _mount("overlay", place, 0, "overlay", options.format(*(f"/proc/self/fd/{layer}" for layer in layers)))
        finally:
            for layer in layers:
                os.close(layer)
        return place

    def _upper(self, folder: str) -> Path:
        upper = self.files.written / folder.lstrip("/")
        with contextlib.suppress(FileExistsError, NotADirectoryError):
            upper.mkdir(parents=True)
            upper.chmod(stat.S_IMODE(os.stat(folder).st_mode) | stat.S_IRWXU)
        return upper

    def _bound(self, path: str) -> str:
        place = self._new_place(folder=os.path.isdir(path))
        _mount(path, place, _BIND | _RECURSIVE)
        return place

    def _new_place(self, *, folder: bool = True) -> str:
        self._places += 1
        if self._places > _MOST_OVERLAYS:
            raise Unavailable(f"this machine's mounts would need more than {_MOST_OVERLAYS} overlays")
        place = self.stage / str(self._places)
        place.mkdir() if folder else place.touch()
        return str(place)


def tidy(files: TrainingFolder) -> None:
    """Removes the overlays' scratch folders, which the kernel leaves without any permission."""
    for scratch in files.work.glob("overlay/*/work"):
        with contextlib.suppress(OSError):
            scratch.chmod(stat.S_IRWXU)
            for inner in scratch.glob("incompat"):
                inner.chmod(stat.S_IRWXU)
                (inner / "volatile").chmod(stat.S_IRWXU)
    shutil.rmtree(files.work / "overlay", ignore_errors=True)
