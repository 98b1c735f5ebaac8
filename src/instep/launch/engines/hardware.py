"""What this machine has, found without importing a framework."""

import os
import platform
import shutil
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

_DEVICE_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
_CGROUP = Path("/sys/fs/cgroup")
_MEMORY_FILES = [("memory.max", "memory.current"), ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes")]


@dataclass(frozen=True)
class Gpu:
    entry: str  # how CUDA_VISIBLE_DEVICES names it
    uuid: str
    name: str
    rocm: bool = False


def may_have_gpus() -> bool:
    """Whether a framework is worth its import to ask. The device files are NVIDIA's, AMD's and those of WSL."""
    has_driver = shutil.which("nvidia-smi") or any(map(os.path.exists, _DEVICE_FILES))
    return bool(has_driver) and os.environ.get("CUDA_VISIBLE_DEVICES") != ""


def visible_gpus() -> list[Gpu]:
    """By NVIDIA's driver: those that CUDA would show a process started from here, in its order."""
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen == "" or not (program := shutil.which("nvidia-smi")):
        return []
    query = [program, "--query-gpu=index,uuid,name", "--format=csv,noheader"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, timeout=60, check=True).stdout
    except (subprocess.SubprocessError, OSError):
        return []
    rows = ([cell.strip() for cell in line.split(",", 2)] for line in listing.splitlines())
    present = [Gpu(row[0], row[1], row[2]) for row in rows if len(row) == 3]
    if chosen is None:
        return present
    visible: list[Gpu] = []
    for entry in (entry.strip() for entry in chosen.split(",")):
        named = [gpu for gpu in present if entry == gpu.entry or (entry[:4] == "GPU-" and gpu.uuid.startswith(entry))]
        if entry.startswith("MIG-"):  # NCCL doesn't join such instances, so only one counts
            return visible or [Gpu(entry, entry, "MIG instance")]
        if len(named) != 1 or any(gpu.uuid == named[0].uuid for gpu in visible):
            break  # CUDA ignores everything from the first entry that it can't use
        visible.append(Gpu(entry, named[0].uuid, named[0].name))
    return visible


def own_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def cores() -> int:
    return len(own_cores())


def running_threads() -> int:
    """Of other programs, for most of the next moment. The load average would still count trainings that have ended."""
    if not (load := Path("/proc/loadavg")).exists():
        return 0
    counts = []
    for _ in range(9):
        time.sleep(0.02)
        counts.append(int(load.read_text().split()[3].partition("/")[0]) - 1)
    return statistics.median_low(counts)


def memory_left_in_container() -> int:
    for limit, used in _MEMORY_FILES:
        if (_CGROUP / limit).exists() and (most := (_CGROUP / limit).read_text().strip()) != "max":
            return int(most) - int((_CGROUP / used).read_text())
    return sys.maxsize


def processor_name() -> str:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else []:
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()
