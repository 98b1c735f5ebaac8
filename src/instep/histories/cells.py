"""A table's columns without their empty cells, which are most of a wide log's."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from instep.histories.frame import Floats, Rows

_NOT_LOGGED = ["", "NA", "N/A", "n/a", "na", "#N/A", "<NA>", "null", "NULL", "None", "none", "-", "--", "\u2013"]
_BLANKS = pa.array([*_NOT_LOGGED, "\u2014"])


@dataclass
class Column:
    """Numbers. NaN is a value that was logged."""

    values: Floats
    rows: Rows | None = None  # None where every row has a value

    @classmethod
    def of(cls, numbers: pa.Array) -> "Column":
        values = pc.cast(numbers.drop_null(), pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        return cls(values, _filled(numbers))

    def spread(self, count: int) -> Floats:
        """A number for each row, NaN where there is none."""
        if self.rows is None:
            return self.values
        values = np.full(count, np.nan)
        values[self.rows] = self.values
        return values

    def within(self, rows: Rows) -> "Column":
        """The column of a table that has only these rows."""
        if self.rows is None:
            return Column(self.values[rows])
        places = np.searchsorted(rows, self.rows)
        inside = rows.take(places, mode="clip") == self.rows
        return Column(self.values[inside], None if inside.sum() == len(rows) else places[inside])


@dataclass
class Cells:
    """Text, in pieces of a size that can be worked on without much memory."""

    texts: pa.ChunkedArray
    rows: Rows | None = None

    @classmethod
    def of(cls, texts: pa.Array) -> "Cells":
        return cls(pa.chunked_array([texts.drop_null()]), _filled(texts))

    def row(self, place: int) -> int:
        return place if self.rows is None else int(self.rows[place])

    def labels(self, count: int) -> "pd.Categorical":
        """A name for each row, empty where there is none."""
        names = list(dict.fromkeys(["", *self.texts.unique().to_pylist()]))
        codes = np.zeros(count, np.int32)
        codes[slice(None) if self.rows is None else self.rows] = pc.index_in(self.texts, pa.array(names)).to_numpy()
        return pd.Categorical.from_codes(codes, pd.Index(names))


class CellsBuilder:
    """Gathers a column, block of rows after block."""

    def __init__(self, *, holds_names: bool = False) -> None:
        self._blanks = _BLANKS[:1] if holds_names else _BLANKS
        self._texts: list[pa.Array] = []
        self._rows: list[Rows | range] = []
        self._count = 0

    def add(self, texts: pa.Array) -> None:
        texts = pc.utf8_trim_whitespace(texts)
        blank = pc.is_in(texts, self._blanks)
        if blank.true_count:
            filled = pc.invert(blank)
            self._rows.append(np.flatnonzero(filled.to_numpy(zero_copy_only=False)) + self._count)
            texts = texts.filter(filled)
        else:
            self._rows.append(range(self._count, self._count + len(texts)))
        self._texts.append(texts)
        self._count += len(blank)

    def cells(self) -> Cells:
        texts = pa.chunked_array(self._texts, pa.string())
        if len(texts) == self._count:
            return Cells(texts)
        rows = [np.arange(part.start, part.stop) if isinstance(part, range) else part for part in self._rows]
        return Cells(texts, np.concatenate(rows))


def _filled(cells: pa.Array) -> Rows | None:
    return np.flatnonzero(cells.is_valid().to_numpy(zero_copy_only=False)) if cells.null_count else None
