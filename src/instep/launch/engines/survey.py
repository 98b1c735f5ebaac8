"""Which GPUs a training can use. Its own framework is asked: the driver also lists those that a CPU build can't."""

import re
import secrets
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import gettempdir
from typing import Any

from instep.errors import MachineError
from instep.launch import software
from instep.launch.engines.base import Job, JobSpec, Process
from instep.launch.engines.hardware import Gpu
from instep.records.containers import Container
from instep.records.folders import TrainingFolder, read_json
from instep.records.numbers import counted
from instep.records.setups import Setup

_SECONDS = 1800  # an image may have to be fetched
_FINDS_THE_FRAMEWORK = re.compile(r"(PATH|(LD_|PYTHON|CUDA_|HSA_|HIP_|ROCM_)\w*)(?<!_VISIBLE_DEVICES)")


@dataclass(frozen=True)
class Software:
    """What of a set-up bears on the answer."""

    python: str
    framework: str
    env: tuple[tuple[str, str], ...]
    container: Container | None

    @classmethod
    def of(cls, setup: Setup) -> "Software":
        env = tuple(entry for entry in setup.env.items() if _FINDS_THE_FRAMEWORK.fullmatch(entry[0]))
        container = setup.container and setup.container.with_mounts(setup.cwd)
        return cls(software.interpreter(setup), software.framework_of(setup), env, container)


@dataclass(frozen=True)
class Usable:
    gpus: tuple[Gpu, ...] = ()
    obstacle: str = ""  # why the node's GPUs can't be used

    @classmethod
    def by_all(cls, answers: Iterable["Usable"]) -> "Usable":
        return min(answers, key=lambda answer: len(answer.gpus))


def survey(
    asked: Software,
    listed: Mapping[int, list[Gpu]],
    start: Callable[[JobSpec], Job],
    folder: Path,
    cancelled: Callable[[], bool] = lambda: False,
) -> dict[int, Usable]:
    """By node. `listed` has what each node's driver lists, and `folder` is one that all of them see."""
    files = TrainingFolder(folder)
    files.work.mkdir(parents=True)
    argv = [asked.python, str(Path(__file__).with_name("ask_framework.py")), asked.framework]
    spec = JobSpec(
        processes=[
            Process(node, node, [*argv, str(files.message("gpus", node))], folder, dict(asked.env)) for node in listed
        ],
        files=files,
        temporary=Path(gettempdir()) / f"instep-{secrets.token_hex(4)}",
        guard=None,
        one_machine=False,
        interpreter=asked.python,
        container=asked.container and asked.container.with_mounts(folder),
        gpus=True,
    )
    job, deadline = start(spec), time.monotonic() + _SECONDS
    try:
        while len(files.numbers("exit")) < len(listed):
            if failures := files.messages("unstarted"):  # perhaps only for want of the runtime's support for GPUs
                return dict.fromkeys(listed, Usable(obstacle=next(iter(failures.values()))))
            if cancelled():
                raise MachineError("The run was cancelled.")
            if time.monotonic() > deadline:
                raise MachineError(f"{asked.python} has not said in {_SECONDS} s which GPUs it can use.")
            job.verify()
            time.sleep(0.1)
    finally:
        job.stop()
    exits = files.exits()
    return {
        node: _broken(files, node) if exits[node].code else _read(read_json(files.message("gpus", node)), listed[node])
        for node in listed
    }


def _broken(files: TrainingFolder, node: int) -> Usable:
    last = (files.log(node).read_text(errors="replace").strip() or "no output").splitlines()[-1]
    return Usable(obstacle=f"the framework broke when it was asked for them, with {last[:300]}")


def _read(answer: dict[str, Any] | None, listed: list[Gpu]) -> Usable:
    if answer is None:  # no framework to ask, as where a command chooses its own interpreter
        return Usable(tuple(listed))
    if "obstacle" in answer:
        return Usable(obstacle=answer["obstacle"])
    uuids = {gpu.entry: gpu.uuid for gpu in listed}
    gpus = [
        Gpu(entry, uuids.get(entry, f"gpu-{entry}"), name, answer["rocm"])
        for entry, name in zip(answer["entries"], answer["names"], strict=False)
    ]
    whole = [gpu for gpu in gpus if "MIG" not in gpu.name and not gpu.entry.startswith("MIG-")]
    return Usable(tuple(whole or gpus[:1]))  # NCCL doesn't join MIG instances


def too_few(ranks: int, usable: Usable) -> str:
    return usable.obstacle or f"{counted(ranks, 'GPU')} would be needed, where {len(usable.gpus)} can be used"
