"""The names of the folders and files in which runs are kept. `records.folders` has those of one training."""

import os
import re
import zlib
from dataclasses import dataclass
from pathlib import Path

from instep.errors import InputError
from instep.records.folders import TrainingFolder
from instep.records.paths import user_path


def home() -> Path:
    try:
        return Path(os.path.realpath(user_path(os.environ.get("INSTEP_HOME") or "~/.instep")))
    except InputError as error:
        raise InputError(f"INSTEP_HOME: {error}") from None


def slurm_folder(job: str) -> Path:
    """Where instep and the nodes of a Slurm job exchange messages while it runs."""
    return home() / "slurm" / job


def looks_folder() -> Path:
    """Where the ranks of watched jobs, on whichever node, leave their looks."""
    return home() / "looks"


def folder_name(name: str) -> str:
    """A safe file name that no other name shares."""
    safe = re.sub(r"[^A-Za-z0-9_-]+", "-", name).strip("-")[:60]
    return name if safe == name else f"{safe}-{zlib.crc32(name.encode()):08x}"


def runs_folder() -> Path:
    return home() / "runs"


def suite_folder(suite: str) -> Path:
    """It holds the runs of every project that has a suite of this name."""
    return runs_folder() / folder_name(suite)


def trend_page(suite: str, project: str) -> Path:
    return suite_folder(suite) / f"trends-{project}.html"


def service_log(name: str) -> Path:
    return home() / "logs" / f"{name}.log"


@dataclass(frozen=True)
class CaseFolder:
    root: Path

    @property
    def history(self) -> Path:
        """The tidy frame of the case's full runs."""
        return self.root / "history.parquet"

    @property
    def measured(self) -> Path:
        """The few figures that trends and baselines are made of."""
        return self.root / "measured.json"

    @property
    def step_trace(self) -> Path:
        """The candidate's pinned steps, which `baseline accept` takes."""
        return self.root / "steps.jsonl.gz"

    @property
    def outcome(self) -> Path:
        return self.root / "outcome.json"

    def training(self, name: str) -> TrainingFolder:
        """A new folder for a training; a name that is taken gets a number."""
        self.root.mkdir(parents=True, exist_ok=True)
        number = 1
        while (path := self.root / (name if number == 1 else f"{name}-{number}")).exists():
            number += 1
        path.mkdir()
        return TrainingFolder(path)


@dataclass(frozen=True)
class RunFolder:
    root: Path

    @property
    def id(self) -> str:
        return self.root.name

    @property
    def owner(self) -> Path:
        return self.root / "owner.json"

    @property
    def lock(self) -> Path:
        """Held while the run is under way."""
        return self.root / "under-way.lock"

    @property
    def result(self) -> Path:
        return self.root / "result.json"

    @property
    def report(self) -> Path:
        return self.root / "report.html"

    @property
    def junit(self) -> Path:
        return self.root / "junit.xml"

    def cases(self) -> list[CaseFolder]:
        return [CaseFolder(path) for path in sorted(self.root.glob("cases/*/"))]

    def measured_files(self) -> list[str]:
        """Each case's `measured`, there or not. As text, since a year of runs has tens of thousands."""
        cases, name = self.root / "cases", CaseFolder(self.root).measured.name
        return [f"{cases}/{case}/{name}" for case in os.listdir(cases)] if cases.is_dir() else []

    def case(self, name: str) -> CaseFolder:
        return CaseFolder(self.root / "cases" / folder_name(name))
