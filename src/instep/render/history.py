"""A history as an overview for the terminal, and as CSV."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from instep.histories.frame import rows_by_name
from instep.histories.nvidia import cells_of
from instep.histories.tracks import Track, each_track
from instep.records.numbers import counted, short, step_number
from instep.render.words import printable

_BARS = "▁▂▃▄▅▆▇█"


def overview(frame: pd.DataFrame) -> str:
    runs = [(name, frame.iloc[rows]) for name, rows in rows_by_name(frame["run"]).items()]
    size = f"{counted(len(frame), 'value')} of {counted(len(frame['metric'].unique()), 'metric')}"
    lines = [f"{frame.attrs['path']}: {frame.attrs['format']}, with {size}."]
    for name, run in runs:
        if len(runs) > 1:
            lines += ["", f"Run {name}{' (the one that is judged)' * (name == frame.attrs['latest'])}"]
        lines += _metrics(run)
    return "\n".join([*lines, *frame.attrs["notes"], *frame.attrs.get("doubts", {}).values()])


def _metrics(run: pd.DataFrame) -> list[str]:
    if cells := cells_of(run):
        rows = [(cell.metric, str(cell.gpus), str(cell.batch_size), short(value)) for cell, value in cells.items()]
        return aligned([("metric", "GPUs", "batch", "value"), *rows])
    header = ("metric", "values", "steps", "first", "last", "least", "most", "")
    return aligned([header, *(_row(metric, track) for metric, track in each_track(run))])


def _row(metric: str, track: Track) -> Sequence[str]:
    finite = track.values[np.isfinite(track.values)]
    count = f"{len(track):,}" + f" ({len(track) - len(finite):,} not finite)" * (len(finite) < len(track))
    steps = " to ".join(dict.fromkeys(map(step_number, track.steps[[0, -1]])))
    extremes = (finite.min(), finite.max()) if len(finite) else (np.nan, np.nan)
    return metric, count, steps, *map(short, (*track.values[[0, -1]], *extremes)), sparkline(track.values)


def sparkline(values: Sequence[float] | np.ndarray, width: int = 24) -> str:
    if len(values) < 2:
        return ""
    with np.errstate(all="ignore"):
        levels = np.array([np.median(part) for part in np.array_split(values, min(width, len(values)))])
        finite = levels[np.isfinite(levels)]
        heights = np.nan_to_num((levels - finite.min()) / np.ptp(finite)) if len(finite) else levels
    return "".join(_BARS[round(h * 7)] if np.isfinite(level) else "x" for level, h in zip(levels, heights, strict=True))


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def as_csv(frame: pd.DataFrame, *, header: bool = True) -> bytes:
    """NaN is written out as a value, and left empty as an epoch."""
    columns, quoted = {}, False
    for name in frame.columns:
        if pd.api.types.is_numeric_dtype(frame[name]):
            columns[name] = pa.array(frame[name].to_numpy(), from_pandas=name != "value")
            continue
        codes, words = pd.factorize(frame[name], use_na_sentinel=False)
        # A spreadsheet would run a cell that starts like a formula.
        texts = ["'" * text.startswith(tuple("=+-@\t")) + text for text in map(printable, map(str, words))]
        quoted = quoted or any(mark in text for text in texts for mark in ',"\n')
        columns[name] = pa.array(texts, pa.string()).take(codes)
    written = pa.BufferOutputStream()
    options = pyarrow.csv.WriteOptions(include_header=False, quoting_style="needed" if quoted else "none")
    pyarrow.csv.write_csv(pa.table(columns), written, options)
    return (",".join(frame.columns).encode() + b"\n") * header + bytes(written.getvalue())
