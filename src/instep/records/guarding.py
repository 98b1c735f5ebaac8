"""Which guard keeps a training from the user's files, and what passes it afterwards."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass, field
from typing import Literal, get_args

from instep.errors import InputError
from instep.records.folders import TrainingFolder, read_json, write_whole

Guard = Literal["mount", "landlock", "none"]
GuardChoice = Literal["auto", "mount", "landlock", "none"]
GUARD_CHOICES: tuple[GuardChoice, ...] = get_args(GuardChoice)


def chosen_guard() -> GuardChoice:
    """The default of `--guard` and of a suite's `guard`."""
    name = os.environ.get("INSTEP_GUARD") or "auto"
    if name not in GUARD_CHOICES:
        raise InputError(f"INSTEP_GUARD must be one of {', '.join(GUARD_CHOICES)}, not {name!r}.")
    return name


@dataclass(frozen=True)
class Guarding:
    """What the supervisor set up, written before the first process starts."""

    guard: Guard | None = "none"  # None: none that was asked for could be had, and nothing was started
    unavailable: list[str] = field(default_factory=list)  # why, for each guard that was tried before
    writable: list[str] = field(default_factory=list)  # folders in which writes are real
    read_only: list[str] = field(default_factory=list)  # what no overlay could be mounted on
    one_machine: bool = False

    def write(self, files: TrainingFolder) -> None:
        write_whole(files.work / "guarding.json", json.dumps(asdict(self)))

    @classmethod
    def read(cls, files: TrainingFolder) -> Guarding | None:
        stored = read_json(files.work / "guarding.json")
        return cls(**stored) if stored else None


@dataclass(frozen=True)
class Kept:
    """A file or folder that the training wrote, and that is to become real once it has ended."""

    path: str
    modified_ns: int | None = None  # of a download: what was changed after it is no longer one
    updates: bool = False  # a tracker's store, whose files may be replaced

    def announce(self, files: TrainingFolder) -> None:
        write_whole(files.work / f"kept-{os.urandom(8).hex()}.json", json.dumps(asdict(self)))

    @classmethod
    def announced(cls, files: TrainingFolder) -> list[Kept]:
        return [cls(**read_json(path)) for path in files.work.glob("kept-*.json")]
