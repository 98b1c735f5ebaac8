"""From named columns to the tidy frame: which are metrics, at which steps, and whose run they are."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from instep.histories.axes import EPOCHS, STEPS, can_count, is_axis, key, named, steps_across_epochs
from instep.histories.cells import Cells, Column
from instep.histories.frame import UNNAMED, Floats, Rows, Series, Unreadable, joined, listed, tidy
from instep.histories.phases import Phases, find_phases, with_phase_in_name

MAX_RUNS = 1000
_CLOCKS = ["timestamp", "_timestamp", "_runtime", "wall_time", "walltime", "relative_time_(process)", "index"]
_METRICS = ["metric", "key", "tag", "name", "metric_name", "variable"]
_RUNS = ["run", "run_id", "run_name", "run_uuid"]

Place = Callable[[int], str]  # names a row in a message


@dataclass
class _Table:
    count: int
    columns: dict[str, Column]
    labels: dict[str, "pd.Categorical"]  # by role: run, metric, phase
    place: Place | None
    notes: list[str]
    by_epoch: bool = field(default=False, init=False)

    def parts(self, role: str) -> Iterator[tuple[str, Rows, "_Table"]]:
        labels = self.labels[role]
        for code in pd.unique(labels.codes):
            rows = np.flatnonzero(labels.codes == code)
            yield str(labels.categories[code]), rows, self._within(rows, role)

    def _within(self, rows: Rows, role: str) -> "_Table":
        columns = {name: part for name, column in self.columns.items() if len((part := column.within(rows)).values)}
        labels = {other: labels[rows] for other, labels in self.labels.items() if other != role}
        return replace(self, count=len(rows), columns=columns, labels=labels, place=None)


def label_columns(names: Sequence[str]) -> dict[str, str]:
    """The columns that say whose value a row holds: "run" and, in a table with a row per value, "metric"."""
    found = {"run": named(names, _RUNS), "metric": named(names, _METRICS) if named(names, ["value"]) else []}
    return {role: matches[0] for role, matches in found.items() if matches}


def from_columns(
    count: int,
    columns: dict[str, Column],
    texts: dict[str, Cells],
    kind: str,
    notes: Sequence[str] = (),
    place: Place | None = None,
) -> pd.DataFrame:
    """With `place`, a value that lacks its step is refused. Without, it takes the last one.

    `columns` and `texts` are emptied, so that a large file isn't held twice.
    """
    roles = label_columns([*texts, *columns])
    labels = {role: texts.pop(name).labels(count) for role, name in roles.items() if name in texts}
    filled = {name: column for name, column in columns.items() if len(column.values)}
    table = _Table(count, filled, labels, place, list(notes))
    if phases := find_phases(texts, table.columns, count):
        table.labels["phase"] = phases.labels
    if left_out := [name for name in texts if not (phases and name == phases.column)]:
        table.notes.append(f"Columns of text were left out: {listed(left_out)}.")
    columns.clear()
    texts.clear()
    names = labels.get("run", pd.Categorical([""])).unique()
    if len(names) > MAX_RUNS:
        raise Unreadable(f"it holds {len(names)} runs, and the limit is {MAX_RUNS}")
    if "run" not in labels:
        return _one_run(table, phases, kind)
    if len(names) == 1:
        return joined({str(names[0]): _one_run(table, phases, kind)}, in_order=False)
    runs = {name: _one_run(part, phases, kind) for name, _, part in table.parts("run")}
    table.columns.clear()
    return joined(runs, in_order=False)


def _one_run(table: _Table, phases: Phases | None, kind: str) -> pd.DataFrame:
    series = [] if phases and phases.certain else _series(table)
    if phases and (phases.certain or not all(one.rises for one in series)):
        series = with_phase_in_name(_by_phase(table), phases)
    table.columns.clear()
    if exported := _runs_of_export(series):
        kind = "a Weights & Biases export"
        return joined({run: tidy(own, kind, by_epoch=table.by_epoch) for run, own in exported.items()}, in_order=False)
    return tidy(series, kind, dict.fromkeys(table.notes), by_epoch=table.by_epoch)


def _by_phase(table: _Table) -> dict[str, list[Series]]:
    """Each phase counts its own steps."""
    series, table.by_epoch = {}, True
    for phase, rows, part in table.parts("phase"):
        series[phase] = _series(part)
        for one in series[phase]:
            one.rows = _at(rows, one.rows)
        table.by_epoch &= part.by_epoch
    return series


def _series(table: _Table) -> list[Series]:
    metrics = _long(table) if "metric" in table.labels else _wide(table)
    if not metrics:
        return []
    epoch = next(iter(named(table.columns, EPOCHS)), None)
    epochs = table.columns[epoch].spread(table.count) if epoch else None
    steps = _steps(table, max((rows for rows, _ in metrics.values()), key=len), epochs)
    table.by_epoch = steps is epochs
    series = [
        Series(metric, rows, _at(steps, rows), values, None if epochs is None else _at(epochs, rows))
        for metric, (rows, values) in metrics.items()
    ]
    for one in series:
        _fill_steps(one, table.place)
    return series


def _steps(table: _Table, rows: Rows, epochs: Floats | None) -> Floats:
    """Each row's step, from the first column that can count the fullest metric's `rows`. NaN where there is none."""
    own_epochs = None if epochs is None else _at(epochs, rows)
    for name in named(table.columns, STEPS):
        steps = table.columns[name].spread(table.count)
        if can_count(name, _at(steps, rows), own_epochs):
            return steps_across_epochs(steps, epochs)
        table.notes.append(f"Its column {name} doesn't count steps, and was left out.")
    if epochs is not None and can_count("epoch", _at(epochs, rows), None):
        return epochs
    table.notes.append("No column counts its steps or epochs, so each metric's values are numbered from 0.")
    return np.broadcast_to(np.nan, table.count)


def _wide(table: _Table) -> dict[str, tuple[Rows, Floats]]:
    every_row = np.arange(table.count)
    return {
        UNNAMED if key(name) == UNNAMED else name: (every_row if column.rows is None else column.rows, column.values)
        for name, column in table.columns.items()
        if name and not is_axis(name) and key(name) not in _CLOCKS and not name.startswith("Unnamed: ")
    }


def _long(table: _Table) -> dict[str, tuple[Rows, Floats]]:
    metrics = {}
    for value in named(table.columns, ["value"]):
        column, names = table.columns[value], table.labels["metric"]
        codes = names.codes if column.rows is None else names.codes[column.rows]
        groups = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes)))
        for name, places in zip(names.categories, groups, strict=False):
            if len(places):
                metric = re.sub(r"^'(?=[=+@-])", "", name) or UNNAMED  # as `show --csv` guards it from spreadsheets
                metrics[metric] = places if column.rows is None else column.rows[places], column.values[places]
    return metrics


def _at(numbers: np.ndarray, rows: Rows) -> np.ndarray:
    """Full columns share one array."""
    return numbers if len(rows) == len(numbers) else numbers[rows]


def _fill_steps(series: Series, place: Place | None) -> None:
    missing = np.isnan(series.steps)
    if missing.all():
        epochs = series.epochs
        if epochs is not None and not np.isnan(epochs).any() and can_count("epoch", epochs, None):
            series.steps = epochs
        else:
            series.steps = np.arange(len(missing), dtype=float)
    elif missing.any() and place:
        raise Unreadable(f"{place(int(series.rows[missing][0]))} has a value for {series.metric}, but no step")
    elif missing.any():
        series.steps = np.asarray(pd.Series(series.steps).ffill().fillna(0), float)


def _runs_of_export(series: list[Series]) -> dict[str, list[Series]]:
    """A chart exported from Weights & Biases has the columns "RUN - METRIC", and the same with __MIN and __MAX."""
    runs: dict[str, list[Series]] = {}
    if not all(" - " in one.metric for one in series):
        return runs
    for one in series:
        run, _, one.metric = one.metric.rpartition(" - ")
        if not one.metric.endswith(("__MIN", "__MAX")) and not is_axis(one.metric):
            runs.setdefault(run, []).append(one)
    return runs
