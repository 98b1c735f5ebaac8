"""What a watched job's ranks leave for `instep watch`: a small file for each look at an optimizer's step."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

from instep.records.folders import TrainingFolder, read_json, write_whole

WATCH_VARIABLE = "INSTEP_WATCH"
EVERY = 100  # steps

Summary = tuple[float, float, float]  # of a tensor: its norm, its sum, and the sum of every third element


class Seen(NamedTuple):
    """A rank's part of one weight, as a step found it."""

    values: Summary
    gradient: Summary | None
    copies: int  # the same on ranks whose wrapper promises them equal values; 0 without a promise


class Shuffle(NamedTuple):
    """The latest pass of a DistributedSampler that has a share for every rank."""

    samples: int
    number: int  # ranks that pack their samples begin a pass at different steps
    share: int
    seed: int | None  # with the epoch added; None if it doesn't shuffle


@dataclass(kw_only=True)
class Look:
    series: str  # the same for the looks at one optimizer, on all ranks whose tensors have the same names
    step: int
    rank: int
    world: int
    time: float
    rates: list[float] = field(default_factory=list)
    tensors: dict[str, Seen] = field(default_factory=dict)
    replicas: int = 0  # the same on ranks that a data-parallel wrapper joins; 0 without one
    batch: int | None = None  # a fingerprint of what a loader delivered last
    loss: float | None = None
    shuffles: list[Shuffle] = field(default_factory=list)
    parts_by_design: str = ""  # what lets copies differ between averagings
    skips_every_step: bool = False  # the loss scaler does, so no optimizer is left to look at

    def write(self, folder: Path) -> None:
        write_whole(folder / f"{os.urandom(8).hex()}.json", json.dumps(vars(self), separators=(",", ":")))

    @classmethod
    def read(cls, path: Path) -> Look | None:
        if (stored := read_json(path)) is None:
            return None
        stored["tensors"] = {
            name: Seen(tuple(values), gradient and tuple(gradient), copies)
            for name, (values, gradient, copies) in stored["tensors"].items()
        }
        return cls(**stored | {"shuffles": [Shuffle(*each) for each in stored["shuffles"]]})


@dataclass(frozen=True)
class Orders:
    """What one watch tells the ranks that it starts."""

    own: str  # its folder, in which they announce themselves
    meeting: str  # holds a folder of looks for each job, which the watches of several nodes share
    every: int = EVERY

    @classmethod
    def within(cls, training: TrainingFolder) -> Orders:
        return cls(str(training.work), str(training.looks))

    def is_due(self, step: int) -> bool:
        """The first looks come sooner, as they tell which ranks hold copies."""
        return step % self.every == 0 or (step < self.every and step.bit_count() == 1)

    def looks_of(self, job: str) -> Path:
        return Path(self.meeting, job)

    def announce(self, job: str, rank: int) -> None:
        Path(self.own, f"rank-{rank}-of-{job}").touch()

    def announced(self) -> dict[str, set[int]]:
        """The ranks of each job."""
        found: dict[str, set[int]] = {}
        for path in Path(self.own).glob("rank-*-of-*"):
            _, rank, _, job = path.name.split("-")
            found.setdefault(job, set()).add(int(rank))
        return found

    def give_up(self, reason: str) -> None:
        write_whole(Path(self.own, f"gave-up-{os.getpid()}.txt"), reason)

    def reasons_to_give_up(self) -> list[str]:
        return sorted({path.read_text("utf-8") for path in Path(self.own).glob("gave-up-*.txt")})

    def to_json(self) -> str:
        return json.dumps(asdict(self))
