"""What to train, and how a training ended."""

import gzip
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

from instep.errors import InputError
from instep.records.containers import Container
from instep.records.folders import TrainingFolder
from instep.records.guarding import GuardChoice, chosen_guard
from instep.records.plan import Plan
from instep.records.secret_rules import PLACEHOLDER, Named
from instep.records.secrets import Concealer
from instep.records.trace import RankTrace


@dataclass(frozen=True, kw_only=True)
class Setup:
    """One side of a case. Exactly one of `script`, `module` and `command` is set.

    Its repr, which pytest prints in tracebacks, leaves out all that may hold a secret.
    """

    script: Path | None = None  # absolute
    module: str | None = None
    command: tuple[str, ...] = field(default=(), repr=False)  # starts its own ranks
    args: tuple[str, ...] = field(default=(), repr=False)
    cwd: Path
    ranks: int
    force_ranks: bool = True  # False lets a script or command that starts its own ranks keep its own number
    python: str | None = None  # None: the interpreter that runs instep
    container: Container | None = None
    framework: str | None = None  # None: whichever the script imports
    env: dict[str, str] = field(default_factory=dict, repr=False)
    python_path: tuple[str, ...] = ()  # folders of ours that go before the training's own
    secrets: dict[str, str] = field(default_factory=dict, repr=False)  # more variables, which are never stored
    engine_secrets: tuple[Named, ...] = field(default=(), repr=False)  # those in Slurm's set-up lines
    seed: int = 0
    timeout: float | None = None  # seconds
    max_steps: int | None = None
    trackers: bool = False
    guard: GuardChoice = field(default_factory=chosen_guard)
    match_batch: bool = True  # for a reference: False if its own arguments set its batch

    def is_but_for_its_ranks(self, other: "Setup") -> bool:
        return replace(self, ranks=other.ranks, force_ranks=other.force_ranks) == other

    @property
    def spans_nodes(self) -> bool:
        """A command that is told of its nodes is started on each."""
        words = " ".join((*self.command, *self.args, *self.env.values()))
        return "{nodes}" in words or "{node_rank}" in words

    @property
    def wanted_secrets(self) -> list[str]:
        """The variables that it names as `{secret:NAME}`."""
        return PLACEHOLDER.findall(" ".join((*self.command, *self.args, *self.env.values())))

    @property
    def filled_secrets(self) -> dict[str, str]:
        values = {**os.environ, **self.secrets}
        return {name: values[name] for name in self.wanted_secrets if name in values}

    @property
    def concealer(self) -> Concealer:
        known = [*self.secrets.items(), *self.filled_secrets.items(), *self.engine_secrets]
        options = self.container.options if self.container else ()
        return Concealer.of((*options, *self.command, *self.args), self.env, known)

    @property
    def main_file(self) -> str | None:
        """The script, the module's file in the working folder, or the first script that the command names."""
        module = (self.module or "").replace(".", os.sep)
        names = [f"{module}.py", f"{module}/__main__.py"] if module else self.concealer.words(self.command)
        files = (os.path.join(self.cwd, name) for name in names if name.endswith((".py", ".sh")))
        return str(self.script) if self.script else next(filter(os.path.isfile, files), None)

    @property
    def title(self) -> str:
        return self.script.name if self.script else self.module or " ".join(self.concealer.words(self.command))


@dataclass(frozen=True)
class Devices:
    kind: Literal["gpu", "cpu"]
    backend: str  # "nccl", "gloo", a Keras strategy's name, or "" where none is known to have been used
    names: tuple[str, ...]  # one per GPU, or the processor's
    processor: str = ""
    is_shared: bool = False  # all ranks have the same GPU
    why_no_gpus: str = ""  # where the machine has some

    @classmethod
    def of_cpu(cls, processor: str, why_no_gpus: str = "") -> "Devices":
        return cls("cpu", "gloo", (processor,), processor, why_no_gpus=why_no_gpus)

    def describe(self) -> str:
        what = "CPU processes" if self.kind == "cpu" else "one shared GPU" if self.is_shared else "GPUs"
        return f"{what}{f' with {self.backend}' * bool(self.backend)} ({self.names[0]})"


@dataclass(kw_only=True)
class Training:
    """A training that has ended, well or badly."""

    setup: Setup
    files: TrainingFolder
    given: Devices
    # "budget": stopped at its step budget. "diverged": its ranks took different paths, then hung or crashed.
    # "refused": it crashed on a write that our guard could not take.
    status: Literal["finished", "budget", "crashed", "timeout", "diverged", "refused"]
    seconds: float
    message: str = ""  # why it broke, in a sentence
    log: str = ""  # the first traceback, or where each rank stands
    killed: bool = False  # by SIGKILL, as when memory runs out
    unconcealed: dict[int, bytes] = field(default_factory=dict, repr=False)  # the logs that held secrets, compressed
    refused: list[str] = field(default_factory=list)  # the paths to which the guard refused a write

    @property
    def ok(self) -> bool:
        return self.status in ("finished", "budget")

    @property
    def plan(self) -> Plan:
        return Plan.load(str(self.files.plan))

    @cached_property
    def traces(self) -> list[RankTrace]:
        return self.files.traces()

    @property
    def devices(self) -> Devices:
        """Those that the ranks really used, and their back end. A script may leave its GPUs alone."""
        headers = [trace.header for trace in self.traces if trace.steps]
        backend = next((header.backend for header in headers if header.backend), "")
        if gpus := tuple(header.device for header in headers if header.device != "cpu"):
            return replace(self.given, backend=backend, names=gpus)
        return replace(Devices.of_cpu(self.given.processor) if headers else self.given, backend=backend)

    @property
    def is_keras(self) -> bool:
        return any(trace.header.is_keras for trace in self.traces)

    @contextmanager
    def printed(self, rank: int) -> Iterator[Path]:
        """The rank's log as it was printed, for checks to read: concealing must change no verdict."""
        log = self.files.log(rank)
        if rank not in self.unconcealed:
            yield log
            return
        with tempfile.TemporaryDirectory(prefix="instep-") as folder:
            (copy := Path(folder, log.name)).write_bytes(gzip.decompress(self.unconcealed[rank]))
            try:
                yield copy
            except InputError as error:
                raise InputError(str(error).replace(str(copy), str(log))) from None
