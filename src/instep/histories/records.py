"""Histories made of JSON records: JSON Lines, MLPerf and DLLogger logs, and lists of records in a JSON document."""

import contextlib
import json
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.json

from instep.histories.columns import from_columns, label_columns
from instep.histories.frame import Unreadable, grouped, steps_across_epochs, tidy
from instep.histories.numbers import Column, from_arrow

MLPERF_MARK = ":::MLLOG "
DLLOGGER_MARK = "DLLL "
MAX_CELLS = 200_000_000  # records times the names that they use
_MLPERF_AXES = ["samples_count", "step_num", "step", "epoch_num", "epoch_count"]
_BATCH = 2000


def number(value: Any) -> float | None:
    """A JSON value as a number. Loggers that keep to strict JSON write NaN, and some write all numbers, as text."""
    if type(value) is float:
        return value
    if type(value) in (int, str):
        with contextlib.suppress(ValueError, OverflowError):
            return float(value)
    return None


def _parsed(text: str, mark: str, notes: list[str]) -> Iterator[dict[str, Any]]:
    """The record on each line; with a `mark`, on each line that has it."""
    lines = text.split("\n")
    for start in range(0, len(lines), _BATCH):
        batch = lines[start : start + _BATCH]
        if mark:
            batch = [line.partition(mark)[2] for line in batch]
        try:
            records = json.loads("[" + ",".join(filter(None, batch)) + "]")
        except ValueError:
            records = [
                _record(line, place, last=place == len(lines), notes=notes)
                for place, line in enumerate(batch, start + 1)
                if line.strip()
            ]
        yield from (record for record in records if type(record) is dict)


def _record(line: str, place: int, *, last: bool, notes: list[str]) -> Any:
    try:
        return json.loads(line)
    except ValueError as error:
        if not last:
            raise Unreadable(f"line {place} is not valid JSON ({getattr(error, 'msg', error)})") from None
        notes.append(f"Line {place} breaks off, and was left out.")


def read_json_lines(text: str) -> pd.DataFrame:
    notes: list[str] = []
    frame = _uniform_lines(text)
    return from_records(_parsed(text, "", notes), "JSON Lines", notes) if frame is None else frame


def _uniform_lines(text: str) -> pd.DataFrame | None:
    """The quick way, for lines that all use the names and types of the first few. Otherwise None."""
    try:
        schema = pyarrow.json.read_json(pa.BufferReader(text[:100_000].rpartition("\n")[0].encode())).schema
        if any(pa.types.is_struct(field.type) for field in schema):
            return None
        options = pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="error")
        table = pyarrow.json.read_json(pa.BufferReader(text.encode()), parse_options=options)
    except pa.ArrowException:
        return None
    cells = {name: table[place].combine_chunks() for place, name in enumerate(table.column_names)}
    labels = {role: cells.pop(name).to_pandas() for role, name in label_columns(list(cells)).items()}
    columns = {}
    for name, cell in cells.items():
        if pa.types.is_integer(cell.type) or pa.types.is_floating(cell.type):
            columns[name] = from_arrow(cell)
        elif pa.types.is_string(cell.type) and any(number(word) is not None for word in cell.unique().to_pylist()):
            return None
    return from_columns(columns, labels, "JSON Lines")


def _flat(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in record.items():
        if type(value) is dict:
            yield from _flat(value, prefix if name in ("metrics", "data", "logs") else f"{prefix}{name}/")
        else:
            yield prefix + name, value


def from_records(records: Iterable[dict[str, Any]], kind: str, notes: list[str]) -> pd.DataFrame:
    cells: dict[str, tuple[list[int], list[Any]]] = {}
    count = 0
    for count, record in enumerate(records, 1):
        for name, value in _flat(record) if dict in map(type, record.values()) else record.items():
            if value is not None:
                rows, values = cells.get(name) or cells.setdefault(name, ([], []))
                rows.append(count - 1)
                values.append(value)
    if count * len(cells) > MAX_CELLS:
        raise Unreadable(f"its {count} records use {len(cells)} names, and the limit is {MAX_CELLS:,} cells")
    labels = {}
    for role, name in label_columns(list(cells)).items():
        rows, values = cells.pop(name)
        labels[role] = pd.Series(list(map(str, values)), rows).reindex(range(count))
    return from_columns({name: _column(name, *cell, count) for name, cell in cells.items()}, labels, kind, notes)


def _column(name: str, rows: list[int], values: list[Any], count: int) -> Column:
    column = Column(np.full(count, np.nan), np.zeros(count, bool))
    numbers = [number(value) for value in values]
    if None not in numbers:
        column.values[rows], column.logged[rows] = numbers, True
    elif numbers.count(None) * 2 <= len(numbers) and any(type(value) in (int, float) for value in values):
        odd = numbers.index(None)
        raise Unreadable(f"record {rows[odd] + 1} has {str(values[odd])[:40]!r} for {name}, which is no number")
    return column


def read_mlperf(text: str) -> pd.DataFrame:
    """Events with a place in the training are values; the others are settings."""
    notes: list[str] = []
    points = []
    axes = set()
    for event in _parsed(text, MLPERF_MARK, notes):
        value, about = event.get("value"), event.get("metadata") or {}
        if event.get("key") == "run_stop" and about.get("status", "success") != "success":
            notes.append(f"The run stopped with the status {about['status']}.")
        if value is None:
            continue
        if type(about.get("step")) is list:  # [epoch, iteration]
            about["step"] = about["step"][-1] if about["step"] else None
        axis = next((name for name in _MLPERF_AXES if number(about.get(name)) is not None), None)
        if axis:
            axes.add(axis)
            for name, item in _flat(value) if type(value) is dict else [(event["key"], value)]:
                if (found := number(item)) is not None:
                    points.append((name, number(about[axis]), found, number(about.get("epoch_num"))))
    if not points:
        raise Unreadable("it is an MLPerf log with settings only: no event has a value and a step")
    notes.append(f"Its steps are MLPerf's {' and '.join(sorted(axes))}.")
    return tidy(grouped(*zip(*points, strict=True)), "an MLPerf log", notes)


def read_dllogger(text: str) -> pd.DataFrame:
    """A step is a number, [epoch], [epoch, iteration, ...], or a summary's name."""
    notes: list[str] = []
    points: list[tuple[str, float, float, float]] = []
    scopes: list[str] = []  # "" for an iteration's value
    for event in _parsed(text, DLLOGGER_MARK, notes):
        place = event.get("step")
        if event.get("type") != "LOG" or place == "PARAMETER":
            continue
        scope, step, epoch = _dllogger_place(place)
        for name, item in event["data"].items():
            if (found := number(item)) is not None:
                points.append((name, step, found, epoch))
                scopes.append(scope)
    if not points:
        raise Unreadable("it is a DLLogger log with parameters only")
    table = pd.DataFrame(points, columns=["metric", "step", "value", "epoch"]).assign(scope=scopes)
    own = table["scope"] == ""
    table.loc[own, "step"] = steps_across_epochs(table["step"][own].to_numpy(), table["epoch"][own].to_numpy())
    # An epoch's or the whole run's figure stands at the last step before it, under a name of its own if need be.
    table["step"] = (table["step"].ffill() if own.any() else table["epoch"].ffill()).fillna(0)
    first_scope = table.groupby("metric")["scope"].transform("first")
    apart = (table["scope"] != first_scope) | ~table["scope"].isin(["", "epoch", "final"])
    table.loc[apart, "metric"] += "/" + table["scope"][apart].replace("", "step")
    return tidy(grouped(table["metric"], table["step"], table["value"], table["epoch"]), "a DLLogger log", notes)


def _dllogger_place(place: Any) -> tuple[str, float, float]:
    match place:
        case int() | float():
            return "", place, math.nan
        case [int(epoch), int(iteration), *_]:
            return "", iteration, epoch
        case [int(epoch)]:
            return "epoch", math.nan, epoch
        case [] | None:
            return "final", math.nan, math.nan
    return str(place), math.nan, math.nan
