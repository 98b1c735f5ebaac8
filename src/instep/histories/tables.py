"""CSV, TSV and "step value" text: Keras' and Lightning's logs, exports, golden losses."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from instep.histories.columns import from_columns, is_axis, label_columns
from instep.histories.frame import UNNAMED, Unreadable, listed
from instep.histories.numbers import is_number, parse_columns

_DELIMITERS = ["\t", ";", "|", ",", " "]
_TITLE_LINES = 50
MAX_COLUMNS = 20_000


@dataclass
class _Layout:
    delimiter: str
    names: list[str]
    skip: int  # lines above the first row of values
    headed: bool = True


def read_table(text: str, file_name: str) -> pd.DataFrame:
    layout = _find_layout(text, file_name)
    if len(layout.names) > MAX_COLUMNS:
        raise Unreadable(f"it has {len(layout.names)} columns, and the limit is {MAX_COLUMNS}")
    named = [name for name in layout.names if name]
    if len(set(named)) < len(named):
        raise Unreadable(f"two columns are both named {pd.Series(named).mode()[0]}. Rename one")
    body = "".join(text.split("\n", layout.skip)[layout.skip :])
    if layout.delimiter == " " and ("  " in body or "\t" in body or " \n" in body or body.startswith(" ")):
        body = "\n".join(" ".join(line.split()) for line in body.split("\n"))
    notes: list[str] = []
    cells = _cells_at_once(body, layout) or _cells_by_row(body, layout, notes)

    def place(row: int) -> str:
        return f"line {next(itertools.islice(_rows(body, layout), row, None))[0]}"

    roles = label_columns(layout.names)
    labels = {role: pc.utf8_trim_whitespace(cells.pop(name)).to_pandas() for role, name in roles.items()}
    columns = parse_columns(cells, place)
    if text_only := [name for name in cells if name not in columns]:
        if axis := next(filter(is_axis, text_only), None):
            raise Unreadable(f"its {axis} column holds text, such as {cells[axis][0].as_py()[:40]!r}, not numbers")
        notes.append(f"Columns of text were left out: {listed(text_only)}.")
    return from_columns(columns, labels, "a table" if layout.headed else "a list of steps and values", notes, place)


def _split(line: str, delimiter: str) -> list[str]:
    cells = line.split() if delimiter == " " else next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip() for cell in cells]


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
            fits = len(names) == len(cells) and all(map(is_number, cells)) and not re.search("[,;]", header)
            fits = fits and (len(names) == 1 or any(map(is_axis, names)))
        else:
            fits = (len(filled) > 1 and any(map(is_axis, names))) or (
                len(names) == len(cells) and (len(filled) > 1 or not names[0])
            )
        if fits:
            return _Layout(delimiter, names, number + 1)
    return None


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


def _cells_at_once(body: str, layout: _Layout) -> dict[str, pa.Array] | None:
    """None for a table with anything irregular in it."""
    places = [str(place) for place in range(len(layout.names))]
    if body.startswith("#") or "\n#" in body:
        return None
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(body.encode()),
            pyarrow.csv.ReadOptions(column_names=places, block_size=1 << 24),
            pyarrow.csv.ParseOptions(delimiter=layout.delimiter, newlines_in_values='"' in body),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(places, pa.string())),
        )
    except pa.ArrowInvalid:
        return None
    cells = {name: table[place].combine_chunks() for place, name in enumerate(layout.names) if name}
    name, first = next(iter(cells.items()))
    if pc.any(pc.match_substring(first, name)).as_py() or (layout.delimiter + ' "') in body or "|-" in body[:200]:
        return None
    return cells


def _rows(body: str, layout: _Layout) -> Iterator[tuple[int, list[str]]]:
    """Rows with their line numbers, without comments, rules and repeats of the header."""
    reader = csv.reader(io.StringIO(body), delimiter=layout.delimiter, skipinitialspace=True)
    place, name = next((place, name) for place, name in enumerate(layout.names) if name)
    for row in reader:
        if not row or row[0].startswith("#"):
            continue
        cell = row[place].strip("\ufeff ") if place < len(row) else ""
        if (cell == name and [cell.strip("\ufeff ") for cell in row] == layout.names) or "---" in cell:
            continue
        yield layout.skip + reader.line_num, row


def _cells_by_row(body: str, layout: _Layout, notes: list[str]) -> dict[str, pa.Array]:
    width = len(layout.names)
    cells: list[str] = []
    unfinished = 0 if body.endswith("\n") else layout.skip + body.count("\n") + 1
    for line, row in _rows(body, layout):
        if len(row) < width and line == unfinished:
            notes.append(f"Line {line} breaks off, and was left out.")
        elif len(row) <= width:
            cells += row + [""] * (width - len(row))
        elif any(cell.strip() for cell in row[width:]):
            raise Unreadable(f"line {line} has {len(row)} cells, but the table has {width} columns")
        else:
            cells += row[:width]
    return {name: pa.array(cells[place::width], pa.string()) for place, name in enumerate(layout.names) if name}
