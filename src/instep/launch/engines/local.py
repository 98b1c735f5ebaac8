"""Ranks as processes on this machine."""

import contextlib
import errno
import fcntl
import itertools
import os
import random
import shutil
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from instep.errors import MachineError
from instep.launch.engines import hardware, runtimes
from instep.launch.engines.base import JobSpec, Slot
from instep.launch.engines.survey import Software, Usable, survey, too_few
from instep.launch.engines.warm import WarmJob, WarmServer
from instep.launch.guards import mounts
from instep.launch.tied import TiedProcess
from instep.records import store
from instep.records.privacy import keep_private
from instep.records.setups import Devices, Setup

# The same for every user and whatever TMPDIR says, as they all share the GPUs.
_GPU_LOCKS = Path("/tmp")
_PORTS = range(15000, 29000)
# Each in its turn: a port still looks free until the ranks that were given it have started.
_ports = itertools.cycle(random.Random().sample(_PORTS, len(_PORTS)))

_surveyed: dict[tuple[Software, tuple[hardware.Gpu, ...]], Usable] = {}
_surveying = threading.Lock()


def usable_gpus(sides: Sequence[Setup] = (), cancelled: Callable[[], bool] = lambda: False) -> Usable:
    """By all the sides' frameworks, or else by that of instep's own interpreter. Each is asked once."""
    if not hardware.may_have_gpus():
        return Usable()
    listed, answers = hardware.visible_gpus(), []
    for asked in dict.fromkeys(map(Software.of, sides or [Setup(cwd=Path.cwd(), ranks=1)])):
        with _surveying, tempfile.TemporaryDirectory(prefix="instep-") as folder:
            if (key := (asked, tuple(listed))) not in _surveyed:
                _surveyed[key] = survey(asked, {0: listed}, LocalJob, Path(folder), cancelled)[0]
        answers.append(_surveyed[key])
    return Usable.by_all(answers)


def default_ranks(setup: Setup) -> int:
    return max(2, len(usable_gpus([setup]).gpus))


def free_port() -> int:
    """Below those that the kernel hands out, one of which any connection may take before the ranks have met."""
    for port in itertools.islice(_ports, 100):
        with socket.socket() as listener, contextlib.suppress(OSError):
            listener.bind(("", port))
            return port
    raise MachineError(f"No port from {_PORTS[0]} to {_PORTS[-1]} is free for the ranks to meet on.", passing=True)


class LocalJob:
    def __init__(self, spec: JobSpec) -> None:
        self._spec = spec
        script = Path(__file__).with_name("contained.py" if spec.container else "supervisor.py")
        self._supervisor = TiedProcess(str(script), spec.to_json())

    def verify(self) -> None:
        if (code := self._supervisor.poll()) is not None:
            raise MachineError(f"The process that supervises the ranks ended with status {code}.", passing=True)

    def stop(self) -> None:
        if self._spec.container and self._supervisor.poll():  # first, as Podman needs its monitor alive for that
            runtimes.remove(self._spec.container, self._spec.temporary)
        self._supervisor.stop()
        if self._supervisor.poll():  # it was killed before it could tidy up
            shutil.rmtree(self._spec.temporary, ignore_errors=True)
            mounts.tidy(self._spec.files)


@dataclass
class LocalAllocation:
    devices: Devices
    slots: Sequence[Slot]
    held: contextlib.ExitStack
    _servers: dict[int, WarmServer] = field(default_factory=dict)

    def crowding(self) -> float:
        wanted = sum(1 if slot.gpu else slot.threads for slot in self.slots)
        # Only threads show a load beyond the cores, and only the cores' own figures show a load on a few of many.
        busy = psutil.cpu_percent(0.1, percpu=True)
        taken = round(sum(busy[core] for core in hardware.own_cores() if core < len(busy)) / 100)
        loads = (hardware.running_threads(), os.cpu_count() or 1), (taken, hardware.cores())
        return max(1.0, *((wanted + others) / max(cores, wanted) for others, cores in loads))

    def spare_memory(self) -> int:
        return min(psutil.virtual_memory().available, hardware.memory_left_in_container())

    def free_port(self, node: int) -> int:
        return free_port()

    def start(self, spec: JobSpec) -> LocalJob | WarmJob:
        # CUDA doesn't survive a fork, and whether an import has touched it can't be told beforehand.
        if spec.warm is None or spec.container or self.devices.kind == "gpu" or sys.platform != "linux":
            return LocalJob(spec)
        if spec.warm not in self._servers or not self._servers[spec.warm].is_alive:
            self._servers[spec.warm] = WarmServer(spec)
            self.held.callback(self._servers[spec.warm].stop)
        return self._servers[spec.warm].start(spec)


@dataclass
class LocalEngine:
    cancelled: Callable[[], bool] = lambda: False
    progress: Callable[[str], None] = lambda _: None
    share_gpu: bool = False  # where there are fewer GPUs than ranks, all of them take one
    _waiting: bool = False

    def _queue(self) -> None:
        if self.cancelled():
            raise MachineError("The run was cancelled.")
        if not self._waiting:
            self.progress("waiting for devices that another case or run holds")
        self._waiting = True
        time.sleep(0.2 + os.getpid() % 10 / 100)

    @contextlib.contextmanager
    def provision(
        self,
        ranks: int,
        sides: Sequence[Setup] = (),
        *,
        cpu: bool = False,
        require_gpus: bool = False,
        alone: bool = False,
    ) -> Iterator[LocalAllocation]:
        usable = Usable() if cpu else usable_gpus(sides, self.cancelled)
        needed = 1 if self.share_gpu and len(usable.gpus) < ranks else ranks
        if (require_gpus or self.share_gpu) and len(usable.gpus) < needed:
            option = "require_gpus" if require_gpus else "the sharing of one"
            raise MachineError(
                f"GPUs are required, and {too_few(needed, usable)}. "
                f"See what `instep doctor` says, or drop {option} to run on CPU processes."
            )
        threads = max(1, hardware.cores() // ranks)
        with contextlib.ExitStack() as held:
            keep_private(store.home())
            machine = store.home() / f"machine-{store.folder_name(socket.gethostname())}.lock"  # homes may be shared
            while not _lock(held, machine, shared=not alone):
                self._queue()
            processor = hardware.processor_name()
            if len(usable.gpus) < needed:
                devices = Devices.of_cpu(processor, too_few(ranks, usable) if usable != Usable() else "")
                yield LocalAllocation(devices, [Slot(0, "127.0.0.1", None, threads)] * ranks, held)
            else:
                taken = _take_gpus(held, usable.gpus, needed, self._queue) * (ranks // needed)
                devices = Devices("gpu", "nccl", tuple(gpu.name for gpu in taken), processor, is_shared=needed < ranks)
                yield LocalAllocation(devices, [Slot(0, "127.0.0.1", gpu, threads) for gpu in taken], held)


def _take_gpus(
    held: contextlib.ExitStack, gpus: Sequence[hardware.Gpu], count: int, wait: Callable[[], None]
) -> list[hardware.Gpu]:
    """Takes all of them or none, so that two runs can't each wait for the other's."""
    while True:
        with contextlib.ExitStack() as attempt:
            taken: list[hardware.Gpu] = []
            for gpu in gpus:
                if len(taken) < count and _lock(attempt, _GPU_LOCKS / f"instep-{store.folder_name(gpu.uuid)}.lock"):
                    taken.append(gpu)
            if len(taken) == count:
                held.push(attempt.pop_all())
                return taken
        wait()


def _lock(held: contextlib.ExitStack, path: Path, *, shared: bool = False) -> bool:
    """The kernel releases such a lock when its holder dies."""
    # A GPU's may be another user's. In the home folder, NFS gives an exclusive lock only to a writer.
    access, mode = (os.O_RDONLY, 0o644) if path.parent == _GPU_LOCKS else (os.O_RDWR, 0o600)
    # Opening another user's file in /tmp is refused if O_CREAT is given.
    descriptor = os.open(path, access | os.O_NOFOLLOW | (0 if path.exists() else os.O_CREAT), mode)
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return False
    except OSError as error:  # Lustre has no locks unless it is mounted with them, nor has NFS without its lock service
        if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
            raise
    held.callback(os.close, descriptor)
    return True
