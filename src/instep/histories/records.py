"""Histories made of JSON records: JSON Lines, and lists of records in a JSON document."""

import contextlib
import json
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.json

from instep.histories.axes import OF_TOTAL, is_axis
from instep.histories.cells import Cells, Column
from instep.histories.columns import from_columns, label_columns
from instep.histories.frame import Unreadable

_BATCH = 12_000  # characters parsed at once: more, and the records would outlive the young garbage collections


def number(value: Any) -> float | None:
    """A JSON value as a number. Loggers that keep to strict JSON write NaN, and some write all numbers, as text."""
    if type(value) is float:
        return value
    if type(value) in (int, str):
        with contextlib.suppress(ValueError, OverflowError):
            return float(value)
    return None


def parsed(text: str, mark: str, notes: list[str]) -> Iterator[dict[str, Any]]:
    """The record on each line; with a `mark`, on each line that has it."""
    start, line_number = 0, 1
    while start < len(text):
        end = text.find("\n", start + _BATCH) + 1 or len(text)
        lines = text[start:end].split("\n")
        if mark:
            lines = [line.partition(mark)[2] for line in lines]
        try:
            records = json.loads("[" + ",".join(filter(None, lines)) + "]")
        except ValueError:
            records = [
                _record(line, line_number + place, last=place == len(lines) - 1, notes=notes)
                for place, line in enumerate(lines)
                if line.strip()
            ]
        yield from [record for record in records if type(record) is dict]
        start, line_number = end, line_number + len(lines) - 1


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
    return from_records(parsed(text, "", notes), "JSON Lines", notes) if frame is None else frame


def _uniform_lines(text: str) -> pd.DataFrame | None:
    """The quick way, for lines that all use the names and types of the first few. Otherwise None."""
    if re.search(r"[\[{](?:[^\]}\[{\n]*[\[{]){20}", text[:100_000]):  # Arrow sets no limit on nesting
        return None
    try:
        schema = pyarrow.json.read_json(pa.BufferReader(text[:100_000].rpartition("\n")[0].encode())).schema
        options = pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="error")
        table = pyarrow.json.read_json(pa.BufferReader(text.encode()), parse_options=options)
    except pa.ArrowException:
        return None
    cells = dict(_flat_columns(table.column_names, [column.combine_chunks() for column in table.columns]))
    labels = label_columns(list(cells)).values()
    columns, texts = {}, {}
    for name, cell in cells.items():
        if pa.types.is_nested(cell.type) or pa.types.is_null(cell.type):
            continue
        if name not in labels and (pa.types.is_integer(cell.type) or pa.types.is_floating(cell.type)):
            columns[name] = Column.of(cell)
            continue
        texts[name] = Cells.of(cell.cast(pa.string()))
        words = texts[name].texts.unique().to_pylist()
        if name not in labels and (is_axis(name) or any(number(word) is not None for word in words)):
            return None
    return from_columns(table.num_rows, columns, texts, "JSON Lines")


def _flat_columns(names: Iterable[str], columns: list[pa.Array], prefix: str = "") -> Iterator[tuple[str, pa.Array]]:
    for name, column in zip(names, columns, strict=True):
        if pa.types.is_struct(column.type):
            yield from _flat_columns((field.name for field in column.type), column.flatten(), _within(prefix, name))
        else:
            yield prefix + name, column


def _within(prefix: str, name: str) -> str:
    return prefix if name in ("metrics", "data", "logs") else f"{prefix}{name}/"


def flat(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in record.items():
        if type(value) is dict:
            yield from flat(value, _within(prefix, name))
        else:
            yield prefix + name, value


def from_records(records: Iterable[dict[str, Any]], kind: str, notes: list[str]) -> pd.DataFrame:
    cells: dict[str, tuple[list[int], list[Any]]] = {}
    count = 0
    for count, record in enumerate(records, 1):
        for name, value in flat(record) if dict in map(type, record.values()) else record.items():
            if value is not None:
                rows, values = cells.get(name) or cells.setdefault(name, ([], []))
                rows.append(count - 1)
                values.append(value)
    labels = label_columns(list(cells)).values()
    columns, texts = {}, {}
    for name, (rows, values) in cells.items():
        filled = None if len(rows) == count else np.array(rows)
        if name not in labels and (numbers := _numbers(name, rows, values)):
            columns[name] = Column(np.array(numbers), filled)
        elif list not in map(type, values):
            texts[name] = Cells(pa.chunked_array([list(map(str, values))], pa.string()), filled)
    return from_columns(count, columns, texts, kind, notes)


def _numbers(name: str, rows: list[int], values: list[Any]) -> list[float | None]:
    """Empty for a column of something else."""
    if is_axis(name):
        values = [re.sub(OF_TOTAL, r"\1", value) if type(value) is str else value for value in values]
    numbers = [number(value) for value in values]
    if None not in numbers:
        return numbers
    diverged = any(value is not None and not math.isfinite(value) for value in numbers)
    if diverged or (numbers.count(None) * 2 <= len(numbers) and any(type(value) in (int, float) for value in values)):
        odd = numbers.index(None)
        raise Unreadable(f"record {rows[odd] + 1} has {str(values[odd])[:40]!r} for {name}, which is no number")
    return []
