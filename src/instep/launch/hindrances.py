"""What on a machine would get in the way, though a training can start there."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import psutil

from instep.launch.engines import hardware
from instep.records import store
from instep.records.guarding import Guarding
from instep.records.setups import Training
from instep.records.versions import outside_the_range

_GIB = 2**30
_LEAST_SHARED_MEMORY, _LEAST_DISK = 1 * _GIB, 5 * _GIB
_NETWORKED = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb", "wekafs", "panfs", "fuse.sshfs", "fuse.gluster")


def of_the_ranks(preflight: Training) -> Iterator[str]:
    """As they saw it, on their nodes and in their container."""
    proofs = preflight.files.proofs().values()
    for proof in proofs:
        yield from outside_the_range(proof.versions)
        if proof.shared_memory < _LEAST_SHARED_MEMORY:
            yield (
                f"/dev/shm on {proof.node} has {proof.shared_memory / 2**20:.0f} MiB free. Loaders' workers and NCCL "
                "die of bus errors when it fills: enlarge it, as with Docker's --shm-size."
            )
    guard = (Guarding.read(preflight.files) or Guarding()).guard
    if guard == "landlock":
        yield "Under the Landlock guard, some compiled code is refused its writes. Have such scripts write to {output}."
    if guard == "none":
        yield "Without a guard, compiled code and shell commands can overwrite your checkpoints with junk weights."


def of_this_machine(*, trains_here: bool) -> Iterator[str]:
    home = store.home()
    if (free := shutil.disk_usage(home).free) < _LEAST_DISK:
        yield (
            f"{home} has {free / _GIB:.1f} GiB free, and gets every file that a training writes. "
            "Make room, or set INSTEP_HOME."
        )
    database = Path(os.environ.get("PREFECT_HOME") or "~/.prefect").expanduser()
    if (kind := network_file_system(database)) and not os.environ.get("PREFECT_API_URL"):
        yield (
            f"Prefect's database in {database} lies on {kind}, so only one machine at a time can run suites. "
            "Set PREFECT_HOME to a local disk."
        )
    if trains_here and (load := os.getloadavg()[0]) > hardware.cores():
        yield f"The load is {load:.1f} on {hardware.cores()} cores. Speed checks will be slow, and may not decide."
    if not shutil.which("git"):
        yield "git is not on PATH, so results name no commit, and `instep bisect` can't run."


def network_file_system(path: Path) -> str | None:
    real = path.resolve()
    around = [each for each in psutil.disk_partitions(all=True) if real.is_relative_to(each.mountpoint)]
    kind = max(reversed(around), key=lambda each: len(each.mountpoint)).fstype if around else ""
    return kind if kind.startswith(_NETWORKED) else None
