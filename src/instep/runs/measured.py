"""The few figures of a case's run that outlive its logs. Trends plot them, and `baseline accept` starts from them."""

import json
from dataclasses import asdict, dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any

from instep.records.folders import write_whole
from instep.records.setups import Devices
from instep.runs.stored_files import read_stored

FORMAT = 1


@dataclass(kw_only=True)
class Measured:
    case: str
    baseline: str | None = None  # the file that the case is gated against
    hardware: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    seeds: list[int] = field(default_factory=list)
    finals: dict[str, float | None] = field(default_factory=dict)  # means over the seeds; None where not finite
    speed: dict[str, Any] = field(default_factory=dict)  # the fields of a baseline's `Speed`
    format: int = FORMAT

    def __post_init__(self) -> None:
        figures = (value for name, value in self.speed.items() if name != "phases")  # which only a baseline reads
        if not all(value is None or isinstance(value, Real) for value in figures):
            raise ValueError("a speed holds numbers only")

    def write(self, path: Path) -> None:
        write_whole(path, json.dumps(asdict(self), allow_nan=False) + "\n")

    @classmethod
    def read(cls, path: str | Path) -> "Measured | None":
        """None if there is no such file."""
        return read_stored(path, cls, FORMAT)


def hardware_of(devices: Devices) -> str:
    return f"{devices.kind}: {' + '.join(sorted(set(devices.names)))}{', shared' * devices.is_shared}"
