"""The interface that every engine gives to the procedures."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from instep.records.folders import TrainingFolder
from instep.records.setups import Devices


@dataclass(frozen=True)
class Slot:
    """Where one rank runs."""

    node: int
    host: str  # as the other nodes reach it
    gpu: str | None  # its entry in the node's CUDA_VISIBLE_DEVICES
    threads: int


@dataclass(frozen=True)
class Process:
    number: int  # names its log and its "exit" message
    node: int
    argv: list[str]
    cwd: Path
    env: dict[str, str] = field(repr=False)  # on top of the node's own; may hold secrets, so never written to disk


class Job(Protocol):
    def verify(self) -> None:
        """Raises MachineError if the job was lost. Exit statuses arrive as "exit" messages in the training's folder."""

    def stop(self) -> None:
        """Ends every process of the job, and returns once they are gone."""


class Allocation(Protocol):
    """Devices that are held for one case. Its trainings run on them one after another."""

    devices: Devices
    slots: Sequence[Slot]

    def free_port(self, node: int) -> int: ...

    def start(self, processes: Sequence[Process], files: TrainingFolder, temporary: Path) -> Job:
        """Starts the processes under a supervisor, which makes `temporary` on each node and removes it afterwards."""


class Engine(Protocol):
    def provision(
        self, ranks: int, *, cpu: bool = False, require_gpus: bool = False, alone: bool = False
    ) -> AbstractContextManager[Allocation]:
        """Waits for devices that no other run holds. `alone` also waits for a quiet machine, to measure speed."""


def describe_job(processes: Sequence[Process], files: TrainingFolder, temporary: Path) -> dict[str, Any]:
    """The job as `supervisor.supervise` takes it."""
    return {
        "temporary": str(temporary),
        "processes": [
            {
                "argv": process.argv,
                "cwd": str(process.cwd),
                "env": process.env,
                "log": str(files.log(process.number)),
                "exit": str(files.message("exit", process.number)),
            }
            for process in processes
        ],
    }
