"""The baseline file: JSON with an entry per case, laid out so that a change shows well in review."""

import json
import re
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from instep.errors import InputError
from instep.histories.frame import Series, Unreadable, joined, tidy
from instep.histories.tracks import Track
from instep.records.secret_rules import is_secret
from instep.records.secrets import MASK, conceal_text, distinct
from instep.text import decode

FORMAT = 1
MAX_POINTS = 200  # of a curve


class _Entry(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Origin(_Entry):
    suite: str = ""
    run: str = ""
    started: str = ""
    commit: str | None = None
    uncommitted_changes: bool = False
    hardware: str = ""
    versions: dict[str, str] = {}
    command: str = ""
    ranks: int = 1
    seeds: list[int] = []
    verdicts: dict[str, str] = {}

    @field_validator("command")
    @classmethod
    def _without_secrets(cls, command: str) -> str:
        """Runs and baselines of instep 0.1.0 hold them."""
        return conceal_text(command)


class Speed(_Entry):
    """One cell of the throughput table. Rates are samples per second over all ranks, and memory is in bytes."""

    hardware: str
    ranks: int
    batch_size: int
    throughput: float = Field(gt=0)
    plain_throughput: float | None = Field(None, gt=0)  # with whatever disturbed the runs left in
    inference: float | None = Field(None, gt=0)
    memory: int | None = Field(None, gt=0)
    phases: dict[str, float] = {}  # the seconds of a mean step
    repeats: int = 1
    run: str = ""

    @property
    def cell(self) -> tuple[str, int, int]:
        return self.hardware, self.ranks, self.batch_size


class Curve(_Entry):
    finals: list[float] = Field(min_length=1)  # one per seed
    steps: list[int | float] = Field(min_length=1)
    epochs: list[int | float | None]
    values: list[float]

    @model_validator(mode="after")
    def _lists_match(self) -> Self:
        if not len(self.steps) == len(self.epochs) == len(self.values) or self.steps != sorted(self.steps):
            raise ValueError("steps, epochs and values must be equally long, and steps in order")
        return self

    @classmethod
    def of(cls, track: Track) -> "Curve":
        kept = track.thinned(MAX_POINTS)
        steps, epochs = ([_plain(number) for number in column] for column in (kept.steps, kept.epochs))
        return cls.model_validate(
            {"finals": list(track.finals), "steps": steps, "epochs": epochs, "values": kept.values.tolist()}
        )

    def track(self) -> Track:
        steps, values, epochs = (np.array(column, float) for column in (self.steps, self.values, self.epochs))
        return Track(steps, values, epochs, tuple(self.finals))


def _plain(number: float) -> int | float | None:
    return None if np.isnan(number) else int(number) if number % 1 == 0 else float(number)


class StepTrace(_Entry):
    file: str = Field(pattern=r"^[\w.@+ -]+/[\w.-]+\.gz$")  # from the baseline file's folder
    sha256: str
    run: str = ""


class CaseBaseline(_Entry):
    origin: Origin = Origin()
    speed: list[Speed] = []
    curves: dict[str, Curve] = {}
    trace: StepTrace | None = None


class Baseline(_Entry):
    instep: Literal["baseline"] = "baseline"
    format: int = FORMAT
    cases: dict[str, CaseBaseline] = {}

    @classmethod
    def parse(cls, document: dict[str, Any]) -> "Baseline":
        if isinstance(version := document.get("format"), int) and version > FORMAT:
            raise Unreadable(f"it is a baseline of format {version}. Upgrade instep to read it")
        try:
            return cls.model_validate(document)
        except ValidationError as error:
            first = error.errors()[0]
            raise Unreadable(f"in this baseline, {'.'.join(map(str, first['loc']))}: {first['msg']}") from None

    @classmethod
    def load(cls, path: Path) -> "Baseline | None":
        """None if the file is something else, such as another tool's history."""
        try:
            with path.open("rb") as file:
                if not re.search(r'"instep"\s*:\s*"baseline"', decode(file.read(1 << 25))):
                    return None
            return cls.parse(json.loads(decode(path.read_bytes())))
        except IsADirectoryError:
            return None
        except (OSError, Unreadable) as error:
            raise InputError(f"Can't read {path}: {getattr(error, 'strerror', error)}.") from None
        except (ValueError, AttributeError, RecursionError) as error:
            raise InputError(f"Can't read {path}: it is not valid JSON ({error}).") from None

    def text(self) -> str:
        text = json.dumps(self.model_dump(), indent=1, ensure_ascii=False, allow_nan=False)
        # A list of numbers takes one line. No string holds a line break, so none can match.
        text = re.sub(r"\[\n[-+\d\s.,enul]+\]", lambda found: json.dumps(json.loads(found[0])), text)
        return text + "\n"

    def conceal_as(self, name: str) -> None:
        """Renames the entries of instep 0.1.0 that have a secret where this case's name has `***`."""
        family = re.sub(r" #\d+$", "", name)
        if MASK not in name or family in self.cases:
            return
        pattern = re.compile("(.+)".join(map(re.escape, family.split(MASK))), re.DOTALL)

        def concealed(old: str) -> str:
            found = pattern.fullmatch(old)
            return family if found and all(is_secret("password", part) for part in found.groups()) else old

        self.cases = dict(zip(distinct(map(concealed, self.cases)), self.cases.values(), strict=True))

    def as_history(self) -> pd.DataFrame:
        """A run per case."""
        runs = {}
        for name, case in self.cases.items():
            tracks = {metric: curve.track() for metric, curve in case.curves.items()}
            series = [
                Series(metric, np.arange(len(one)), one.steps, one.values, one.epochs) for metric, one in tracks.items()
            ]
            if series:
                runs[name] = tidy(series, "a baseline of instep")
        if not runs:
            raise Unreadable("it is a baseline of instep without curves")
        return joined(runs, in_order=False)
