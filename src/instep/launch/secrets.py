"""Takes secrets out of what a training printed."""

import dataclasses
import json
from collections.abc import Collection
from enum import Enum
from typing import Any, TypeVar, cast

from instep.records.folders import TrainingFolder, write_whole
from instep.records.trace import read_rank, to_line

T = TypeVar("T")
_OUR_OWN_WORDS = {"case", "check", "cause", "stage", "severity"}


def conceal(record: T, secrets: Collection[str]) -> T:
    """A copy of the record in which no text holds a secret."""
    forms = _forms(secrets)

    def clean(value: Any) -> Any:
        if isinstance(value, str) and not isinstance(value, Enum):
            for form in forms:
                value = value.replace(form, "***")
        elif isinstance(value, list):
            return [clean(item) for item in value]
        elif isinstance(value, dict):
            return {key: clean(item) for key, item in value.items()}
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            names = (field.name for field in dataclasses.fields(value) if field.name not in _OUR_OWN_WORDS)
            return dataclasses.replace(value, **{name: clean(getattr(value, name)) for name in names})
        return value

    return cast(T, clean(record)) if forms else record


def conceal_logs(files: TrainingFolder, ranks: int, secrets: Collection[str]) -> None:
    """For a training that has ended: its logs, and the tracebacks in its traces."""
    for rank in range(ranks if secrets else 0):
        if files.log(rank).exists():
            log = files.log(rank).read_bytes().decode(errors="surrogateescape")
            write_whole(files.log(rank), conceal(log, secrets).encode(errors="surrogateescape"))
        if (path := files.trace(rank)).exists() and (trace := read_rank(path)) and trace.end and trace.end.message:
            clean = dataclasses.replace(trace.end, message=conceal(trace.end.message, secrets))
            write_whole(path, path.read_bytes().replace(to_line(trace.end).encode(), to_line(clean).encode()))


def _forms(secrets: Collection[str]) -> list[str]:
    """Each secret as it is, and as Python and JSON quote it; the longest first."""
    forms = {form for secret in secrets for form in (secret, secret.strip(), repr(secret)[1:-1], _in_json(secret))}
    return sorted(filter(None, forms), key=len, reverse=True)


def _in_json(secret: str) -> str:
    return json.dumps(secret)[1:-1]
