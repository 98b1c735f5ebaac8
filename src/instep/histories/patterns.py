"""A history picked out of a script's output by a regular expression."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from instep.histories.columns import from_columns
from instep.histories.frame import Unreadable
from instep.histories.numbers import parse_columns


def read_by_pattern(text: str, pattern: str) -> pd.DataFrame:
    """Each named group is a metric, apart from `step` and `epoch`."""
    try:
        compiled = re.compile(pattern, re.MULTILINE)
    except re.error as error:
        raise Unreadable(f"the pattern is no regular expression: {error}") from None
    if not set(compiled.groupindex) - {"step", "epoch"}:
        raise Unreadable(r"the pattern names no metric: write a group such as (?P<loss>\S+)")
    text = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", text)  # colours
    found = compiled.findall(text)
    if not found:
        raise Unreadable(f"no line matches the pattern {pattern}")
    cells = {
        name: pa.array([match[group - 1] for match in found] if compiled.groups > 1 else found, pa.string())
        for name, group in compiled.groupindex.items()
    }
    cells = {name: pc.utf8_rtrim(cell, ",;") for name, cell in cells.items()}
    columns = parse_columns(cells, lambda row: f"match {row + 1}")
    if name := next((name for name in cells if name not in columns), None):
        raise Unreadable(f"the pattern's group {name} matches text that is no number, such as {cells[name][0]}")
    for name in {"step", "epoch"} & set(columns):  # with alternatives, a value may follow the line with its step
        columns[name].values = np.asarray(pd.Series(columns[name].values).ffill(), float)
    return from_columns(columns, {}, "a script's output")
