"""A history picked out of a script's output by a regular expression."""

import re

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from instep.histories.cells import CellsBuilder, Column
from instep.histories.columns import from_columns
from instep.histories.consoles import without_escapes
from instep.histories.frame import Unreadable
from instep.histories.numbers import take_numbers

_PHASES = {"phase", "mode", "split"}


def read_by_pattern(text: str, pattern: str) -> pd.DataFrame:
    """Each named group is a metric, apart from `step`, `epoch` and one that names the phase."""
    try:
        compiled = re.compile(pattern, re.MULTILINE)
    except re.error as error:
        raise Unreadable(f"the pattern is no regular expression: {error}") from None
    if not set(compiled.groupindex) - {"step", "epoch", *_PHASES}:
        raise Unreadable(r"the pattern names no metric: write a group such as (?P<loss>\S+)")
    found = compiled.findall(without_escapes(text))
    if not found:
        raise Unreadable(f"no line matches the pattern {pattern}")
    cells = {}
    for name, group in compiled.groupindex.items():
        texts = pa.array([match[group - 1] for match in found] if compiled.groups > 1 else found, pa.string())
        builder = CellsBuilder()
        builder.add(pc.utf8_rtrim(texts, ",;"))
        cells[name] = builder.cells()
    columns = take_numbers(cells, lambda row: f"match {row + 1}")
    for name, column in cells.items():
        if name not in _PHASES:
            raise Unreadable(f"the pattern's group {name} matches text that is no number, such as {column.texts[0]}")
    for name in {"step", "epoch"} & set(columns):  # with alternatives, a value may follow the line with its step
        columns[name] = Column.of(pa.array(pd.Series(columns[name].spread(len(found))).ffill()))
    return from_columns(len(found), columns, cells, "a script's output")
