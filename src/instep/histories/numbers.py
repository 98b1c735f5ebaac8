"""Cells as numbers, however a logger, a person or a spreadsheet spelled them."""

import re
from collections.abc import Callable, Iterable

import pyarrow as pa
import pyarrow.compute as pc

from instep.histories.axes import OF_TOTAL, is_axis
from instep.histories.cells import Cells, Column
from instep.histories.frame import Unreadable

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


def is_number(cell: str) -> bool:
    return any(re.match(form, cell.strip()) for form in (_PLAIN, _COMMA_DECIMAL, _COMMA_GROUPS, _POINT_DECIMAL))


def take_numbers(cells: dict[str, Cells], place: Callable[[int], str]) -> dict[str, Column]:
    """Takes the columns that hold numbers out of `cells`, and leaves those of text. `place` names a row."""
    spelled = [name for name, column in cells.items() if not _is_plain(column.texts)]
    for name in spelled:
        parts = [_respelled(part, counts=is_axis(name)) for part in cells[name].texts.chunks]
        cells[name].texts = pa.chunked_array(parts, pa.string())
    numeric = [name for name in cells if name not in spelled or _holds_numbers(cells[name].texts)]
    comma = bool(set(spelled) & set(numeric)) and _has_decimal_comma(
        part for name in numeric for part in cells[name].texts.chunks
    )
    return {name: _parse(name, cells.pop(name), comma, place, plain=name not in spelled) for name in numeric}


def _is_plain(texts: pa.ChunkedArray) -> bool:
    try:
        for part in texts.chunks:
            pc.cast(part, pa.float64())
    except pa.ArrowInvalid:
        return False
    return True


def _matches(cells: pa.Array, form: str) -> pa.Array:
    return pc.match_substring_regex(cells, form)


def _respelled(cells: pa.Array, *, counts: bool) -> pa.Array:
    if counts:
        cells = pc.replace_substring_regex(cells, OF_TOTAL, r"\1")
    if pc.any(_matches(cells, "[(\\['= \u2019\u2212\u00a0\u202f]")).as_py():
        for form, plain in _RESPELLINGS:
            cells = pc.replace_substring_regex(cells, form, plain)
    return cells


def _holds_numbers(cells: pa.ChunkedArray) -> bool:
    """Whether text in this column is a damaged number, rather than a name or a date."""
    numbers = pc.sum(_matches(cells, f"{_PLAIN}|{_COMMA_DECIMAL}|{_COMMA_GROUPS}|{_POINT_GROUPS}|^[0-9.+-]+%$"))
    return bool((numbers.as_py() or 0) * 4 >= len(cells))


def _has_decimal_comma(parts: Iterable[pa.Array]) -> bool:
    """Decided for the whole file, from the cells that can be read only one way."""
    unclear, points = None, False
    for cells in parts:
        if len(commas := cells.filter(_matches(cells, _COMMA_DECIMAL))):
            if not pc.all(_matches(commas, _COMMA_GROUPS)).as_py():
                return True
            unclear = unclear or commas[0].as_py()
        points = points or pc.any(pc.and_not(_matches(cells, _POINT_DECIMAL), _matches(cells, _POINT_GROUPS))).as_py()
    if unclear and not points:
        raise Unreadable(f"the comma in {unclear} may mark decimals or thousands. Save it with decimal points")
    return False


def _parse(name: str, cells: Cells, comma: bool, place: Callable[[int], str], *, plain: bool) -> Column:
    parts, done = [pa.array([], pa.float64())], 0
    for part in cells.texts.chunks:
        if plain and not comma:
            parts.append(pc.cast(part, pa.float64()))
            continue
        groups, mark = (_POINT_GROUPS, ".") if comma else (_COMMA_GROUPS, ",")
        texts = pc.if_else(_matches(part, groups), pc.replace_substring(part, mark, ""), part)
        if comma:
            texts = pc.replace_substring(texts, ",", ".")
        percent = pc.ends_with(texts, "%")
        texts = pc.utf8_rtrim(texts, "%")
        if (odd := pc.index(_matches(texts, _PLAIN), False).as_py()) >= 0:
            where = place(cells.row(done + odd))
            raise Unreadable(f"{where} has {part[odd].as_py()[:40]!r} for {name}, which is no number")
        numbers = pc.cast(texts, pa.float64())
        parts.append(pc.if_else(percent, pc.divide(numbers, 100.0), numbers))
        done += len(part)
    return Column(pa.concat_arrays(parts).to_numpy(), cells.rows)
