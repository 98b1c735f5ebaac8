"""The interface that every engine gives to its users."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Protocol

from instep.records.folders import TrainingFolder
from instep.records.guarding import GuardChoice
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


@dataclass(frozen=True, kw_only=True)
class JobSpec:
    processes: Sequence[Process]
    files: TrainingFolder
    temporary: Path  # made on each node, and removed afterwards
    guard: GuardChoice | None  # None: it is no training, and its writes are meant to be real
    one_machine: bool
    trackers: bool = False
    warm: int | None = None  # jobs with the same number may be forked from one process that has imported torch

    def to_json(self) -> dict[str, Any]:
        processes = [{**asdict(process), "cwd": str(process.cwd)} for process in self.processes]
        return vars(self) | {"processes": processes, "files": str(self.files.root), "temporary": str(self.temporary)}

    @classmethod
    def from_json(cls, sent: dict[str, Any]) -> "JobSpec":
        processes = [Process(**process | {"cwd": Path(process["cwd"])}) for process in sent["processes"]]
        paths: dict[str, Any] = {"files": TrainingFolder(Path(sent["files"])), "temporary": Path(sent["temporary"])}
        fields: dict[str, Any] = {**sent, **paths, "processes": processes}
        return cls(**fields)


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

    def start(self, spec: JobSpec) -> Job:
        """Starts the processes, under a supervisor on each node."""


class Engine(Protocol):
    def provision(
        self, ranks: int, *, cpu: bool = False, require_gpus: bool = False, alone: bool = False
    ) -> AbstractContextManager[Allocation]:
        """Waits for devices that no other run holds. `alone` also waits for a quiet machine, to measure speed."""
