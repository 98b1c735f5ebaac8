"""The few figures of a case's run that outlive its logs. Trends plot them, and `baseline accept` starts from them."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from instep.errors import InputError
from instep.records.folders import write_whole
from instep.records.setups import Devices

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

    def write(self, path: Path) -> None:
        write_whole(path, json.dumps(asdict(self), allow_nan=False) + "\n")

    @classmethod
    def read(cls, path: str | Path) -> "Measured | None":
        """None if there is no such file, or only the remains of one."""
        try:
            with open(path, "rb") as file:
                fields = json.loads(file.read())
            if fields["format"] <= FORMAT:
                return cls(**fields)
        except (OSError, ValueError, KeyError, TypeError):
            return None
        raise InputError(f"{path} is of format {fields['format']}. Upgrade instep to read it.")


def hardware_of(devices: Devices) -> str:
    return f"{devices.kind}: {' + '.join(sorted(set(devices.names)))}"
