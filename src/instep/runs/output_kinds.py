"""The kinds of file that commands write for the user, and how an earlier one of each is known."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from instep.records.results import Verdict

_HEAD = 4096  # bytes
_LARGEST_JSON = 1 << 28


@dataclass(frozen=True)
class Kind:
    name: str  # as in "it is not ..."
    recognises: Callable[[Path], bool]


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEAD)


def _begins_with(pattern: bytes) -> Callable[[Path], bool]:
    return lambda path: bool(re.match(pattern, _head(path), re.DOTALL))


def _json_object(path: Path) -> dict[str, Any]:
    if path.stat().st_size > _LARGEST_JSON or not _head(path).lstrip().startswith(b"{"):
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, RecursionError):
        return {}


def _is_result(path: Path) -> bool:
    found = _json_object(path)
    lists = all(isinstance(found.get(key), list) for key in ("checks", "findings"))
    return lists and isinstance(found.get("format"), int) and found.get("verdict") in list(Verdict)


def _is_nvidias(entry: type) -> Callable[[Path], bool]:
    def recognises(path: Path) -> bool:
        found = _json_object(path)
        metrics = found.get("metrics") if "metric_keys" in found else None
        return isinstance(metrics, dict) and all(isinstance(each, entry) for each in metrics.values())

    return recognises


def _is_baseline(path: Path) -> bool:
    from instep.histories.baseline_file import Baseline

    return Baseline.load(path) is not None


RESULT = Kind("a result of instep", _is_result)
JUNIT = Kind(
    "a JUnit report of instep",
    _begins_with(rb"<\?xml version='1.0' encoding='utf-8'\?>\s*<testsuites tests=\"\d+\"( \w+=\"\d+\"){3} name="),
)
REPORT = Kind(
    "a report of instep",
    _begins_with(rb"\s*<!doctype html>.*\"default-src 'none'; img-src data:.*<title>(PASS|FAIL|INCONCLUSIVE|ERROR): "),
)
TRENDS = Kind(
    "a page of instep's trends",
    _begins_with(rb'<!doctype html>\s*<html lang="en"><meta charset="utf-8"><title>Trends of '),
)
THROUGHPUT = Kind("a throughput table in NVIDIA's format", _is_nvidias(dict))
CURVES = Kind("a curve file in NVIDIA's format", _is_nvidias(list))
BASELINE = Kind("a baseline of instep", _is_baseline)
NEW = Kind("empty", lambda path: False)  # for what users go on to edit, as a suite
