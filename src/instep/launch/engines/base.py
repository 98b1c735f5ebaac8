"""The interface that every engine gives to its users."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from instep.launch.engines.hardware import Gpu
from instep.records.containers import Container
from instep.records.folders import TrainingFolder
from instep.records.guarding import GuardChoice

if TYPE_CHECKING:  # a supervisor in a container may have Python 3.10
    from instep.records.setups import Devices, Setup


@dataclass(frozen=True)
class Slot:
    """Where one rank runs."""

    node: int
    host: str  # as the other nodes reach it
    gpu: Gpu | None
    threads: int


@dataclass(frozen=True)
class Process:
    number: int  # names its log and its "exit" message
    node: int
    argv: list[str]
    cwd: Path
    env: dict[str, str] = field(repr=False)  # on top of the node's own; may hold secrets, so never written to disk
    ahead: dict[str, str] = field(default_factory=dict)  # of a search path, which a node or an image has its own of

    def on_this_node(self) -> Process:
        paths = {name: (os.environ | self.env).get(name, "") for name in self.ahead}
        for name, first in self.ahead.items():
            if not (paths[name] + os.pathsep).startswith(first + os.pathsep):
                paths[name] = os.pathsep.join(filter(None, [first, paths[name]]))
        return replace(self, env=self.env | paths, ahead={})


@dataclass(frozen=True, kw_only=True)
class JobSpec:
    processes: Sequence[Process]
    files: TrainingFolder
    temporary: Path  # made on each node, and removed afterwards
    guard: GuardChoice | None  # None: it is no training, and its writes are meant to be real
    one_machine: bool
    trackers: bool = False
    warm: int | None = None  # jobs with the same number may be forked from one process that has imported torch
    container: Container | None = None
    interpreter: str = ""  # for the supervisor in that container
    gpus: bool = False  # the container is to see them

    def to_json(self) -> dict[str, Any]:
        processes = [{**asdict(process), "cwd": str(process.cwd)} for process in self.processes]
        paths = {"files": str(self.files.root), "temporary": str(self.temporary)}
        return vars(self) | paths | {"processes": processes, "container": self.container and asdict(self.container)}

    @classmethod
    def from_json(cls, sent: dict[str, Any]) -> JobSpec:
        processes = [Process(**process | {"cwd": Path(process["cwd"])}) for process in sent["processes"]]
        paths: dict[str, Any] = {"files": TrainingFolder(Path(sent["files"])), "temporary": Path(sent["temporary"])}
        container = sent["container"] and Container(**sent["container"])
        fields: dict[str, Any] = {**sent, **paths, "processes": processes, "container": container}
        return cls(**fields)


class Job(Protocol):
    def verify(self) -> None:
        """Raises MachineError if the job was lost. Exit statuses arrive as "exit" messages in the training's folder."""

    def stop(self) -> None:
        """Ends every process of the job, and returns once they are gone."""


class Allocation(Protocol):
    """Devices that are held for one case. Its trainings run on them one after another, or two at a time."""

    devices: Devices
    slots: Sequence[Slot]

    def crowding(self) -> float:
        """How many times as long the ranks would need for their work now, for sharing cores with other programs."""

    def spare_memory(self) -> int:
        """Bytes on the host for trainings that live together, to take turns. With none, they never do."""

    def free_port(self, node: int) -> int: ...

    def start(self, spec: JobSpec) -> Job:
        """Starts the processes, under a supervisor on each node."""


class Engine(Protocol):
    def provision(
        self,
        ranks: int,
        sides: Sequence[Setup] = (),
        *,
        cpu: bool = False,
        require_gpus: bool = False,
        alone: bool = False,
    ) -> AbstractContextManager[Allocation]:
        """Waits for devices that no other run holds, and that the frameworks of all the `sides` can use.

        `alone` also waits for a quiet machine, to measure speed.
        """
