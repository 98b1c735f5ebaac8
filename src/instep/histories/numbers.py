"""Cells as numbers, however a logger, a person or a spreadsheet spelled them."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from instep.histories.frame import Floats, Unreadable

_NOT_LOGGED = ["", "NA", "N/A", "n/a", "na", "#N/A", "<NA>", "null", "NULL", "None", "none", "-", "--", "\u2013"]
_NOT_LOGGED += ["\u2014"]
_PLAIN = r"(?i)^[+-]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?|nan|inf|infinity)$"
_COMMA_DECIMAL = r"(?i)^[+-]?([0-9]*|[1-9][0-9]{0,2}(\.[0-9]{3})+),[0-9]+(e[+-]?[0-9]+)?%?$"
_COMMA_GROUPS = r"^[+-]?[1-9][0-9]{0,2}(,[0-9]{2,3})*,[0-9]{3}(\.[0-9]*)?%?$"
_POINT_DECIMAL = r"(?i)^[+-]?[0-9,]*\.[0-9]+(e[+-]?[0-9]+)?%?$"
_POINT_GROUPS = r"^[+-]?[1-9][0-9]{0,2}(\.[0-9]{3})+(,[0-9]*)?%?$"
_RESPELLINGS = [
    (r"^(?:tensor|tf\.Tensor|np\.float[0-9]+|array)\(\[?([^,\])]*).*\)$", r"\1"),
    (r"^\[(.*)\]$|^'(.*)$|^=\"(.*)\"$", r"\1\2\3"),
    ("\u2212", "-"),
    ("([0-9])[ '\u2019\u00a0\u202f]([0-9]{3})\\b", r"\1\2"),
    ("([0-9])[ '\u2019\u00a0\u202f]([0-9]{3})\\b", r"\1\2"),  # again, as groups overlap
    ("[ \u00a0\u202f]%$", "%"),
]


@dataclass
class Column:
    values: Floats
    logged: NDArray[np.bool_]  # False where the cell is empty, which is not the same as NaN


def is_number(cell: str) -> bool:
    return any(re.match(form, cell.strip()) for form in (_PLAIN, _COMMA_DECIMAL, _COMMA_GROUPS, _POINT_DECIMAL))


def from_arrow(numbers: pa.Array) -> Column:
    values = pc.cast(numbers, pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    return Column(values, numbers.is_valid().to_numpy(zero_copy_only=False))


def parse_columns(cells: dict[str, pa.Array], place: Callable[[int], str]) -> dict[str, Column]:
    """The columns that hold numbers. `place` names a row in a message."""
    texts = {name: _blanked(column) for name, column in cells.items()}
    try:
        return {name: from_arrow(pc.cast(text, pa.float64())) for name, text in texts.items()}
    except pa.ArrowInvalid:
        pass
    texts = {name: _respelled(text) for name, text in texts.items()}
    texts = {name: text for name, text in texts.items() if _holds_numbers(text)}
    comma = _has_decimal_comma(texts.values())
    return {name: _parse(name, text, comma, place) for name, text in texts.items()}


def _blanked(cells: pa.Array) -> pa.Array:
    cells = pc.utf8_trim_whitespace(cells)
    return pc.if_else(pc.is_in(cells, pa.array(_NOT_LOGGED)), None, cells)


def _matches(cells: pa.Array, form: str) -> pa.Array:
    return pc.match_substring_regex(cells, form)


def _respelled(cells: pa.Array) -> pa.Array:
    if pc.any(_matches(cells, "[(\\['= \u2019\u2212\u00a0\u202f]")).as_py():
        for form, plain in _RESPELLINGS:
            cells = pc.replace_substring_regex(cells, form, plain)
    return cells


def _holds_numbers(cells: pa.Array) -> bool:
    """Whether text in this column is a damaged number, rather than a name or a date."""
    numbers = pc.sum(_matches(cells, f"{_PLAIN}|{_COMMA_DECIMAL}|{_COMMA_GROUPS}|{_POINT_GROUPS}|^[0-9.+-]+%$"))
    return bool((numbers.as_py() or 0) * 4 >= len(cells) - cells.null_count)


def _has_decimal_comma(columns: Iterable[pa.Array]) -> bool:
    """Decided for the whole file, from the cells that can be read only one way."""
    cells = pa.chunked_array(list(columns), pa.string())
    commas = cells.filter(_matches(cells, _COMMA_DECIMAL))
    if not len(commas):
        return False
    if not pc.all(_matches(commas, _COMMA_GROUPS)).as_py():
        return True
    if pc.any(pc.and_not(_matches(cells, _POINT_DECIMAL), _matches(cells, _POINT_GROUPS))).as_py():
        return False
    raise Unreadable(f"the comma in {commas[0]} may mark decimals or thousands. Save it with decimal points")


def _parse(name: str, cells: pa.Array, comma: bool, place: Callable[[int], str]) -> Column:
    groups, mark = (_POINT_GROUPS, ".") if comma else (_COMMA_GROUPS, ",")
    plain = pc.if_else(_matches(cells, groups), pc.replace_substring(cells, mark, ""), cells)
    if comma:
        plain = pc.replace_substring(plain, ",", ".")
    percent = pc.ends_with(plain, "%")
    plain = pc.utf8_rtrim(plain, "%")
    row = pc.index(_matches(plain, _PLAIN), False).as_py()
    if row >= 0:
        raise Unreadable(f"{place(row)} has {cells[row].as_py()[:40]!r} for {name}, which is no number")
    numbers = pc.cast(plain, pa.float64())
    return from_arrow(pc.if_else(percent, pc.divide(numbers, 100.0), numbers))
