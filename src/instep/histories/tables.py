"""CSV, TSV and "step value" text: Keras' and Lightning's logs, exports, golden losses."""

import bisect
import csv
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from instep.histories.axes import MAYBE_SIZES, OF_TOTAL, is_axis, key
from instep.histories.cells import Cells, CellsBuilder
from instep.histories.columns import from_columns, label_columns
from instep.histories.frame import UNNAMED, Rows, Unreadable
from instep.histories.numbers import is_number, take_numbers
from instep.histories.phases import is_phase

_DELIMITERS = ["\t", ";", "|", ",", " "]
_TITLE_LINES = 50
MAX_COLUMNS = 20_000
BLOCK = 1 << 22  # characters that are split into cells at once


@dataclass
class _Layout:
    delimiter: str
    names: list[str]
    skip: int  # lines above the first row of values
    headed: bool = True


@dataclass
class Table:
    """Holds nothing of the file's text, so that a large one can be let go before the frame is built."""

    kind: str
    cells: dict[str, Cells] = field(default_factory=dict)
    count: int = 0
    notes: list[str] = field(default_factory=list)
    first_rows: list[int] = field(default_factory=list)  # of each block
    lines: list[range | Rows] = field(default_factory=list)  # of each block's rows

    def place(self, row: int) -> str:
        block = bisect.bisect_right(self.first_rows, row) - 1
        return f"line {self.lines[block][row - self.first_rows[block]]}"

    def history(self) -> pd.DataFrame:
        labels = {name: self.cells.pop(name) for name in label_columns(list(self.cells)).values()}
        columns = take_numbers(self.cells, self.place)
        for name in self.cells:
            if is_axis(name) and key(name) not in MAYBE_SIZES:
                example = self.cells[name].texts[0].as_py()[:40]
                raise Unreadable(f"its {name} column holds text, such as {example!r}, not numbers")
        while labels:
            self.cells.update([labels.popitem()])
        pa.default_memory_pool().release_unused()
        return from_columns(self.count, columns, self.cells, self.kind, self.notes, self.place)


def read_table(text: str, file_name: str) -> Table:
    layout = _find_layout(text, file_name)
    if len(layout.names) > MAX_COLUMNS:
        raise Unreadable(f"it has {len(layout.names)} columns, and the limit is {MAX_COLUMNS}")
    named = [name for name in layout.names if name]
    if len(set(named)) < len(named):
        raise Unreadable(f"two columns are both named {pd.Series(named).mode()[0]}. Rename one")
    table = Table("a table" if layout.headed else "a list of steps and values")
    labels = label_columns(named).values()
    builders = {name: CellsBuilder(holds_names=name in labels) for name in named}
    for above, body in _blocks(text, layout):
        cells, lines = _cells_at_once(body, above, layout) or _cells_by_row(body, above, layout, table.notes)
        for builder, texts in zip(builders.values(), cells, strict=True):
            builder.add(texts)
        table.first_rows.append(table.count)
        table.lines.append(lines)
        table.count += len(lines)
    table.cells = {name: builders.pop(name).cells() for name in named}
    return table


def _blocks(text: str, layout: _Layout) -> Iterator[tuple[int, str]]:
    """The values, in blocks of whole rows, each with the number of lines above it."""
    start, above = 0, layout.skip
    for _ in range(layout.skip):
        start = text.find("\n", start) + 1 or len(text)
    while start < len(text):
        end = text.find("\n", start + BLOCK) + 1 or len(text)
        quotes = text.count('"', start, end)
        while quotes % 2 and end < min(len(text), start + 3 * BLOCK):  # a cell in quotes may hold line breaks
            further = text.find("\n", end) + 1 or len(text)
            quotes, end = quotes + text.count('"', end, further), further
        body = text[start:end]
        if layout.delimiter == " " and ("  " in body or "\t" in body or " \n" in body or body.startswith(" ")):
            body = "\n".join(" ".join(line.split()) for line in body.split("\n"))
        yield above, body
        start, above = end, above + body.count("\n")


def _split(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        return line.split()
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    except csv.Error:  # by the wrong delimiter, a wide row is one cell that is too long
        return [line]


def _find_layout(text: str, file_name: str) -> _Layout:
    """A header is the line above the first values; title lines may stand above it."""
    top = enumerate(text[: 4 << 20].split("\n", _TITLE_LINES)[:_TITLE_LINES])
    lines = [(number, line) for number, line in top if line.strip(' \t,;|"-:')]
    above: tuple[int, str] | None = None
    for number, line in lines:
        if not line.startswith("#"):
            layout = (_headed(*above, line) if above else None) or _bare(number, line, file_name)
            if layout:
                return layout
        if not (line.startswith("#") and above and _names_axis(above[1])):
            above = number, line.removeprefix("#")
    if above and _names_axis(above[1]) and len(lines) == 1 and not any(map(is_number, above[1].split())):
        raise Unreadable("it has a header and no values")
    raise Unreadable(
        "it is in no format that instep knows. For a script's output, give a pattern such as "
        r"'step (?P<step>\d+) loss (?P<loss>\S+)'"
    )


def _names_axis(line: str) -> bool:
    return any(map(is_axis, re.split(r'[\s,;|"]+', line)))


def _headed(number: int, header: str, first_row: str) -> _Layout | None:
    for delimiter in [*(mark for mark in _DELIMITERS[:-1] if mark in header), " "]:
        names, cells = _split(header, delimiter), _split(first_row, delimiter)
        filled = [name for name in names if name]
        if any(map(is_number, filled)) or not any(map(is_number, cells)):
            continue
        if delimiter == " ":
            fits = len(names) == len(cells) and all(map(_fits_between_spaces, cells)) and not re.search("[,;]", header)
            fits = fits and (len(names) == 1 or any(map(is_axis, names)))
        else:
            fits = (len(filled) > 1 and any(map(is_axis, names))) or (
                len(names) == len(cells) and (len(filled) > 1 or not names[0])
            )
        if fits:
            return _Layout(delimiter, names, number + 1)
    return None


def _fits_between_spaces(cell: str) -> bool:
    return is_number(cell) or bool(re.match(OF_TOTAL, cell)) or is_phase(cell)


def _bare(number: int, line: str, file_name: str) -> _Layout | None:
    for delimiter in ["\t", ";", " ", ","]:
        cells = _split(line.rstrip(" \t;,"), delimiter)
        if len(cells) < 2 or not all(map(is_number, cells)):
            continue
        if len(cells) == 2:
            return _Layout(delimiter, ["step", UNNAMED], number, headed=False)
        if len(cells) == 3 and re.fullmatch(r"\d{13}", cells[0]):  # one metric of an MLflow store
            return _Layout(delimiter, ["timestamp", file_name, "step"], number, headed=False)
        raise Unreadable(f"it has {len(cells)} columns of numbers and no header. Add a line that names them")
    return _Layout("\t", [UNNAMED], number, headed=False) if is_number(line) else None


def _cells_at_once(body: str, above: int, layout: _Layout) -> tuple[Sequence[pa.Array], range | Rows] | None:
    """Each named column, and each row's line. None for a block with anything irregular in it."""
    places = [str(place) for place in range(len(layout.names))]
    if body.startswith("#") or "\n#" in body:
        return None
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(body.encode()),
            pyarrow.csv.ReadOptions(column_names=places, block_size=1 << 26, use_threads=False),
            pyarrow.csv.ParseOptions(delimiter=layout.delimiter, newlines_in_values='"' in body),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(places, pa.string())),
        )
    except pa.ArrowInvalid:
        return None
    cells = {name: table[place].combine_chunks() for place, name in enumerate(layout.names) if name}
    name, first = next(iter(cells.items()))
    if pc.any(pc.match_substring(first, name)).as_py() or (layout.delimiter + ' "') in body or "|-" in body[:200]:
        return None
    if table.num_rows != body.count("\n") + (not body.endswith("\n")):  # empty lines, or cells of several lines
        return None
    return list(cells.values()), range(above + 1, above + 1 + table.num_rows)


def _rows(body: str, above: int, layout: _Layout) -> Iterator[tuple[int, list[str]]]:
    """Rows with their line numbers, without comments, rules and repeats of the header."""
    reader = csv.reader(io.StringIO(body), delimiter=layout.delimiter, skipinitialspace=True)
    place, name = next((place, name) for place, name in enumerate(layout.names) if name)
    for row in reader:
        if not row or row[0].startswith("#"):
            continue
        cell = row[place].strip("\ufeff ") if place < len(row) else ""
        if (cell == name and [cell.strip("\ufeff ") for cell in row] == layout.names) or "---" in cell:
            continue
        yield above + reader.line_num, row


def _cells_by_row(body: str, above: int, layout: _Layout, notes: list[str]) -> tuple[Sequence[pa.Array], range | Rows]:
    width = len(layout.names)
    cells: list[str] = []
    lines: list[int] = []
    unfinished = 0 if body.endswith("\n") else above + body.count("\n") + 1
    for line, row in _rows(body, above, layout):
        if len(row) < width and line == unfinished:
            notes.append(f"Line {line} breaks off, and was left out.")
            continue
        if any(cell.strip() for cell in row[width:]):
            raise Unreadable(f"line {line} has {len(row)} cells, but the table has {width} columns")
        cells += row[:width] + [""] * (width - len(row))
        lines.append(line)
    columns = [pa.array(cells[place::width], pa.string()) for place, name in enumerate(layout.names) if name]
    return columns, np.array(lines, np.intp)
