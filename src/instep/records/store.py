"""The folder in which runs are kept. Only this module and `probe.layout` know file names."""

import json
import os
import re
import secrets
import zlib
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from instep.errors import InputError
from instep.records.folders import TrainingFolder, write_whole
from instep.records.results import Result


def home() -> Path:
    chosen = os.environ.get("INSTEP_HOME")
    return (Path(chosen).expanduser() if chosen else Path.home() / ".instep").resolve()


def slurm_folder(job: str) -> Path:
    """Where instep and the nodes of a Slurm job exchange messages while it runs."""
    return home() / "slurm" / job


def folder_name(name: str) -> str:
    """A safe file name that no other name shares."""
    safe = re.sub(r"[^A-Za-z0-9_-]+", "-", name).strip("-")[:60]
    return name if safe == name else f"{safe}-{zlib.crc32(name.encode()):08x}"


def suite_folder(suite: str) -> Path:
    return home() / "runs" / folder_name(suite)


def suite_runs() -> list["RunFolder"]:
    """The runs of every suite, the newest first."""
    paths = (home() / "runs").glob("*/[0-9]*-*-*/")
    return [RunFolder(path) for path in sorted(paths, key=lambda path: path.name, reverse=True)]


def trend_page(suite: str) -> Path:
    return suite_folder(suite) / "trends.html"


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

    @classmethod
    def create(cls, suite: str, mark: str = "") -> "RunFolder":
        """A new run of the named suite. Run ids sort by time, and end in `mark`."""
        run_id = f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{mark or secrets.token_hex(3)}"
        root = suite_folder(suite) / run_id
        try:
            root.mkdir(parents=True)
        except OSError as error:
            raise InputError(f"Can't make {root}: {error.strerror}. Set INSTEP_HOME to a writable folder.") from None
        return cls(root)

    @property
    def id(self) -> str:
        return self.root.name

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


def write_result(path: Path, result: Result) -> None:
    write_whole(path, json.dumps(result.to_json(), indent=1, allow_nan=False) + "\n")
