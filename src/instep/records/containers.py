"""The container in which a training runs."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, get_args

from instep.records.paths import user_path

Runtime = Literal["apptainer", "singularity", "pyxis", "enroot", "docker", "podman"]
RUNTIMES: tuple[Runtime, ...] = get_args(Runtime)


@dataclass(frozen=True)
class Container:
    image: str  # an absolute path, or a name that the runtime knows
    runtime: Runtime | None = None  # None: the first on the node that takes such an image
    mounts: tuple[str, ...] = ()  # folders that it sees under their own paths
    options: tuple[str, ...] = field(default=(), repr=False)  # the runtime's own, which may hold a secret

    @property
    def is_on_disk(self) -> bool:
        return self.image.startswith("/")

    def with_mounts(self, *folders: Path) -> "Container":
        """Each also by its real path, as a link may lead out of all that is mounted. Outer ones come first."""
        paths = {*self.mounts, *map(str, folders)}
        paths |= {os.path.realpath(path) for path in paths}
        return replace(self, mounts=tuple(sorted(paths)))


def image_at(typed: str, folder: Path) -> str:
    """A name may hold slashes too, so only what looks like a file, or is one, is taken for a path."""
    path = os.path.abspath(user_path(typed, folder))
    is_path = typed.startswith(("/", ".", "~")) or typed.endswith((".sif", ".simg", ".sqsh", ".squashfs", "/"))
    is_there = os.path.isfile(path) or os.path.isdir(os.path.join(path, ".singularity.d"))
    return path if "://" not in typed and (is_path or is_there) else typed
