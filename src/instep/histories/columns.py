"""From named columns to the tidy frame: which is the step, which are metrics, and whose run they are."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from instep.histories.frame import UNNAMED, Floats, Series, Unreadable, grouped, joined, steps_across_epochs, tidy
from instep.histories.numbers import Column

_STEPS = ["step", "global_step", "trainer/global_step", "train/global_step", "_step", "iteration", "iter", "steps"]
_STEPS += ["iterations", "globalstep", "batch_idx", "batch"]
_EPOCHS = ["epoch", "epochs", "train/epoch"]
_CLOCKS = ["timestamp", "_timestamp", "_runtime", "wall_time", "walltime", "relative_time_(process)", "index"]
_METRICS = ["metric", "key", "tag", "name", "metric_name", "variable"]
_RUNS = ["run", "run_id", "run_name", "run_uuid"]


def key(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def is_axis(name: str) -> bool:
    return key(name) in _STEPS + _EPOCHS


def _find(names: Sequence[str], wanted: Sequence[str]) -> str | None:
    by_key = {key(name): name for name in reversed(names)}
    return next((by_key[word] for word in wanted if word in by_key), None)


def label_columns(names: Sequence[str]) -> dict[str, str]:
    """The columns that say whose value a row holds: "run" and, in a table with a row per value, "metric"."""
    found = {"run": _find(names, _RUNS), "metric": _find(names, _METRICS) if _find(names, ["value"]) else None}
    return {role: name for role, name in found.items() if name}


def from_columns(
    columns: dict[str, Column],
    labels: dict[str, Any],
    kind: str,
    notes: Sequence[str] = (),
    place: Callable[[int], str] | None = None,
) -> pd.DataFrame:
    """With `place`, which names a row, a value that lacks its step is refused. Without, it takes the last one."""
    columns = {name: column for name, column in columns.items() if column.logged.any()}
    if "run" in labels:
        codes, names = pd.factorize(pd.Series(labels["run"]).fillna(""))
        if len(names) > 1000:
            raise Unreadable(f"it holds {len(names)} runs, and the limit is 1000")
        runs = {}
        for code, run in enumerate(names):
            rows = np.flatnonzero(codes == code)
            part = {name: Column(column.values[rows], column.logged[rows]) for name, column in columns.items()}
            metrics = {"metric": pd.Series(labels["metric"]).iloc[rows]} if "metric" in labels else {}
            runs[str(run)] = from_columns(part, metrics, kind, notes)
        return joined(runs, in_order=list(names) == [str(number) for number in range(len(names))])
    step, epoch = _find(list(columns), _STEPS), _find(list(columns), _EPOCHS)
    epochs = columns[epoch].values if epoch else None
    steps = steps_across_epochs(columns[step].values, epochs) if step else epochs
    if steps is None:
        notes = [*notes, "It has no step or epoch column, so each metric's values are numbered from 0."]
        steps = np.full(max((len(column.values) for column in columns.values()), default=0), np.nan)
    series = _long(columns, labels["metric"], steps, epochs) if "metric" in labels else _wide(columns, steps, epochs)
    for one in series:
        _fill_steps(one, place)
    by_epoch = bool(epoch and not step)
    if exported := _runs_of_export(series):
        kind = "a Weights & Biases export"
        return joined({run: tidy(own, kind, by_epoch=by_epoch) for run, own in exported.items()}, in_order=False)
    return tidy(series, kind, notes, by_epoch=by_epoch)


def _wide(columns: dict[str, Column], steps: Floats, epochs: Floats | None) -> list[Series]:
    series = []
    for name, column in columns.items():
        if name and not is_axis(name) and key(name) not in _CLOCKS and not name.startswith("Unnamed: "):
            rows = np.flatnonzero(column.logged)
            metric = UNNAMED if key(name) == UNNAMED else name
            series.append(Series(metric, rows, steps[rows], column.values[rows], _at(epochs, rows)))
    return series


def _long(columns: dict[str, Column], metrics: Any, steps: Floats, epochs: Floats | None) -> list[Series]:
    if not (value := _find(list(columns), ["value"])):
        return []
    rows = np.flatnonzero(columns[value].logged)
    names = pd.Series(metrics).iloc[rows].fillna(UNNAMED)
    series = grouped(names, steps[rows], columns[value].values[rows], _at(epochs, rows))
    for one in series:
        one.rows = rows[one.rows]
        one.metric = re.sub(r"^'(?=[=+@-])", "", one.metric)  # as `show --csv` guards it from spreadsheets
    return series


def _at(epochs: Floats | None, rows: Any) -> Floats | None:
    return None if epochs is None else epochs[rows]


def _fill_steps(series: Series, place: Callable[[int], str] | None) -> None:
    missing = np.isnan(series.steps)
    if missing.all():
        by_epoch = series.epochs is not None and not np.isnan(series.epochs).any()
        series.steps = np.asarray(series.epochs if by_epoch else np.arange(len(missing)), float)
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
