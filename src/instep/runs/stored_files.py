"""Reads a run's JSON files back into types, and refuses what is cut short, foreign or of a newer format."""

import functools
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from instep.errors import InputError
from instep.records import results
from instep.records.results import Verdict
from instep.records.store import RunFolder
from instep.runs import owners
from instep.runs.owners import Owner

T = TypeVar("T")

_REMOVE_RUN = "Restore it, or delete that run's folder."


def read_stored(path: str | Path, kind: type[T], newest_format: int, remedy: str = _REMOVE_RUN) -> T | None:
    """None if there is no such file."""
    try:
        with open(path, "rb") as file:
            stored = json.loads(file.read())
        version = stored["format"]
        if version <= newest_format:
            found: T = _adapter(kind).validate_python(stored)  # type: ignore[arg-type]
            return found
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}. {remedy}") from None
    except (ValidationError, KeyError, TypeError):
        raise InputError(f"Can't read {path}: it doesn't hold what instep stores there. {remedy}") from None
    except (ValueError, RecursionError):
        raise InputError(f"Can't read {path}: it is cut short, or is no JSON. {remedy}") from None
    raise InputError(f"{path} is of format {version}. Upgrade instep to read it.")


@functools.cache
def _adapter(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


@dataclass(frozen=True)
class StoredCheck:
    case: str
    check: str
    verdict: Verdict


@dataclass(frozen=True)
class StoredFinding:
    case: str
    check: str
    cause: str
    severity: str


@dataclass(frozen=True)
class StoredSide:
    program: tuple[str, ...] = ()
    args: tuple[str, ...] = ()
    ranks: int = 1


@dataclass(frozen=True)
class StoredCase:
    name: str
    verdict: Verdict
    candidate: StoredSide = StoredSide()
    versions: dict[str, dict[str, str]] = field(default_factory=dict)  # by side


@dataclass(frozen=True)
class StoredResult:
    """What is read back of a result. Only that of a suite's run has more than checks and findings."""

    checks: list[StoredCheck]
    findings: list[StoredFinding]
    cases: tuple[StoredCase, ...] = ()
    left_out: dict[str, list[str]] = field(default_factory=dict)  # by case: the checks that were not chosen
    suite: str = ""
    suite_file: str = ""
    run: str = ""
    folder: str = ""
    started: str = ""
    ended: str | None = None
    commit: str | None = None
    uncommitted_changes: bool = False


def read_result(path: Path, remedy: str = _REMOVE_RUN) -> StoredResult | None:
    return read_stored(path, StoredResult, results.FORMAT, remedy)


def read_owner(run: RunFolder) -> Owner | None:
    """None for a run that is of no suite, such as one of `instep check`."""
    if owner := read_stored(run.owner, Owner, owners.FORMAT):
        return owner
    result = read_result(run.result)
    return Owner.by_path(result.suite, Path(result.suite_file)) if result and result.suite_file else None
