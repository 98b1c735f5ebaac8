"""Keeps what instep stores from other users. INSTEP_HOME may hold other things too, and those stay as they are."""

import re
import stat
from contextlib import suppress
from pathlib import Path

_OTHERS = stat.S_IRWXG | stat.S_IRWXO
# By their paths from INSTEP_HOME: what instep makes, and the folders that it makes them in.
_OURS = re.compile(
    r"runs/[^/]+/(\d{8}-\d{6}-[^/]+|trends(-[^/]+)?\.html)|slurm/instep-[0-9a-f]+|logs/(server|worker)\.(log|old)"
    r"|(machine|accept)\.lock|server-password"
)
_HOLDERS = re.compile(r"\.|logs|slurm|runs(/[^/]+)?")


def make_private_folder(folder: Path) -> None:
    """Makes the folder and those above it that are missing, all for this user alone."""
    if not folder.parent.exists():
        make_private_folder(folder.parent)
    folder.mkdir(mode=0o700, exist_ok=True)


def close_to_others(path: Path) -> None:
    # Some file systems have no modes, and what is another user's is not ours to change.
    with suppress(OSError):
        if (mode := path.stat().st_mode) & _OTHERS and not mode & stat.S_ISVTX:
            path.chmod(stat.S_IMODE(mode) & ~_OTHERS)


def keep_private(home: Path) -> None:
    """Makes the home, or closes all of instep's that is open in it: each folder as a whole, if it holds no more."""
    make_private_folder(home)
    if home.stat().st_mode & _OTHERS:
        _close(home, home)


def _close(path: Path, home: Path) -> bool:
    """Whether it is all instep's."""
    place = path.relative_to(home).as_posix()
    ours = bool(_OURS.fullmatch(place))
    if not ours and _HOLDERS.fullmatch(place):
        with suppress(OSError):
            inside = [_close(entry, home) for entry in path.iterdir()]
            if not inside and path != home:  # it may be the user's, and has nothing to hide
                return True
            ours = all(inside)
    if ours:
        close_to_others(path)
    return ours
