"""The tidy frame that every reader gives: a row per value, with the columns metric, step, value, epoch and run."""

import difflib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from instep.errors import InputError

COLUMNS = ["metric", "step", "value", "epoch", "run"]
UNNAMED = "value"  # the metric of a file that names none

Floats = NDArray[np.float64]
Rows = NDArray[np.intp]

_PHASES = "If the rows are of several phases, name those in a column `phase`."


class Unreadable(Exception):
    """Why a history can't be read. `read_history` adds the file's name."""


@dataclass
class Series:
    """One metric's values, in the order in which they were written. Series may share their rows, steps and epochs."""

    metric: str
    rows: Rows  # each value's place in the file
    steps: Floats
    values: Floats
    epochs: Floats | None = None

    @property
    def rises(self) -> bool:
        return bool((self.steps[1:] > self.steps[:-1]).all())


def series_of(metric: str, steps: Iterable[float], values: Iterable[float]) -> Series:
    axis = np.fromiter(steps, float)
    return Series(metric, np.arange(len(axis)), axis, np.fromiter(values, float))


def grouped(metrics: Any, steps: Any, values: Any, epochs: Any = None) -> list[Series]:
    """Splits parallel columns into a series per metric."""
    codes, names = pd.factorize(pd.Series(metrics))
    steps, values = np.asarray(steps, float), np.asarray(values, float)
    epochs = None if epochs is None else np.asarray(epochs, float)
    groups = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes)))
    return [
        Series(str(name), rows, steps[rows], values[rows], None if epochs is None else epochs[rows])
        for name, rows in zip(names, groups, strict=False)
    ]


def tidy(series: Sequence[Series], kind: str, notes: Iterable[str] = (), *, by_epoch: bool = False) -> pd.DataFrame:
    """Runs that were appended to one file are told apart; within a run, values are sorted by metric and step.

    The values are taken out of `series`, so that those of a large file aren't held twice.
    """
    series = sorted((one for one in series if len(one.values)), key=lambda one: one.metric)
    if not series:
        raise Unreadable(f"it is {kind}, but holds no values")
    axes = {id(one.steps): one.steps for one in series}.values()
    if not all(steps.min() > -(2**53) and steps.max() < 2**53 for steps in axes):
        raise Unreadable("a step is not a finite number below 2**53")
    whole = all(np.array_equal(np.floor(steps), steps) for steps in axes)
    starts = _restarts(series, by_epoch and whole)
    doubts: dict[str, str] = {}
    parts = sorted((part for one in series for part in _parts(one, starts, doubts)), key=lambda part: part[0])
    values = np.concatenate([one.values[places] for _, one, places in parts])
    for one in series:
        one.values = np.empty(0)
        one.epochs = one.steps if by_epoch else one.epochs
    pa.default_memory_pool().release_unused()
    steps = [one.steps[places] for _, one, places in parts]
    sizes = list(map(len, steps))
    epochs = [
        np.broadcast_to(np.nan, size) if one.epochs is None else one.epochs[places]
        for (_, one, places), size in zip(parts, sizes, strict=True)
    ]
    columns = {
        "metric": _repeated([one.metric for _, one, _ in parts], sizes),
        "step": np.concatenate(steps, dtype=np.int64 if whole else float, casting="unsafe"),
        "value": values,
        "epoch": np.concatenate(epochs),
        "run": _repeated([str(run) for run, _, _ in parts], sizes),
    }
    frame = pd.DataFrame(columns, copy=False)
    frame.attrs = {"format": kind, "notes": list(notes), "latest": None if starts else "0", "doubts": doubts}
    return frame


def _repeated(names: list[str], sizes: Sequence[int]) -> "pd.Categorical[Any]":
    labels = pd.Categorical(names, categories=list(dict.fromkeys(names)))
    return pd.Categorical.from_codes(np.repeat(labels.codes, sizes), dtype=labels.dtype)


def _parts(series: Series, starts: list[int], doubts: dict[str, str]) -> Iterator[tuple[int, Series, slice | Rows]]:
    """The places of each run's values, in order of step."""
    cuts = np.array([0, *np.searchsorted(series.rows, starts), len(series.rows)])
    for run in np.flatnonzero(np.diff(cuts)).tolist():
        places = slice(cuts[run], cuts[run + 1])
        steps = series.steps[places]
        if not (steps[1:] < steps[:-1]).any():
            yield run, series, places
            continue
        order = np.argsort(steps, kind="stable")
        if doubt := _unfinished_return(series.metric, steps, order):
            doubts.setdefault(str(run), doubt)
        yield run, series, order + cuts[run]


def _unfinished_return(metric: str, steps: Floats, order: Rows) -> str:
    """A resumed run logs again every step that it went back on. Rows in no order at all repeat no step."""
    last_of_step = np.append(np.diff(steps[order]) > 0, True)
    if last_of_step.all():
        return ""
    least_after = np.minimum.accumulate(steps[::-1])[::-1]
    kept = order[last_of_step]
    if not len(left := kept[steps[kept] > least_after[kept]]):
        return ""
    return (
        f"{metric} goes back from step {steps[left[-1]]:.15g} to {least_after[left[-1]]:.15g} and never makes up the "
        "way, so it is unclear which values count. If a run was resumed, let it finish, or remove what it abandoned "
        f"(TensorBoard's writer does with purge_step). {_PHASES}"
    )


def _restarts(series: Sequence[Series], by_epoch: bool) -> list[int]:
    """The rows at which a new run begins. One that falls back only part of the way has resumed: it is the same run."""
    gaps = []
    for one in {(id(one.rows), id(one.steps)): one for one in series}.values():
        if one.rises:
            continue
        back, level = one.steps[1:] < one.steps[:-1], one.steps[1:] == one.steps[:-1]
        at_start = one.steps[1:] <= one.steps[0]
        fell = at_start & back
        if by_epoch and not (back | level).all() and not level[~at_start].any():
            fell = at_start  # a row per epoch, and some run ended after its first
        if fell.any() and not np.diff(np.sort(one.steps)).all():
            gaps += [(int(one.rows[place + 1]), int(one.rows[place])) for place in np.flatnonzero(fell)]
    starts: list[int] = []
    for row, previous in sorted(gaps):
        if not starts or starts[-1] <= previous:
            starts.append(row)
    return starts


def joined(runs: dict[str, pd.DataFrame], *, in_order: bool) -> pd.DataFrame:
    """Named runs in one frame. Unless they are `in_order` of time, none of them is the latest."""
    parts, notes = [], []
    doubts: dict[str, str] = {}
    for name, frame in runs.items():
        own = rows_by_name(frame["run"])
        names = {run: f"{name}/{run}" if len(own) > 1 else name for run in own}
        parts.append(frame.assign(run=frame["run"].astype("category").cat.rename_categories(names)))
        notes += frame.attrs["notes"]
        doubts |= {names[run]: doubt for run, doubt in frame.attrs.get("doubts", {}).items()}
    whole = stacked(parts)
    latest = name if len(own) == 1 and (in_order or len(runs) == 1) else None
    whole.attrs = {**frame.attrs, "notes": list(dict.fromkeys(notes)), "latest": latest, "doubts": doubts}
    return whole


def stacked(frames: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """One below the other. pandas would spell out the names in every row, where the frames have different ones."""
    if len(frames) == 1:
        return frames[0]
    types = {
        column: pd.CategoricalDtype(list(dict.fromkeys(name for frame in frames for name in frame[column].unique())))
        for column in ("metric", "run")
    }
    return pd.concat([frame.astype(types) for frame in frames], ignore_index=True)


def rows_by_name(names: "pd.Series[Any]") -> dict[str, slice | Rows]:
    """In order of appearance. Rows that stand together are given as a slice, which takes them without a copy."""
    labels = pd.Categorical(names)
    cuts = [0, *(np.flatnonzero(labels.codes[1:] != labels.codes[:-1]) + 1).tolist(), len(labels)]
    if len(cuts) - 1 == len(first := pd.unique(labels.codes[cuts[:-1]] if len(labels) else labels.codes)):
        places: list[slice | Rows] = list(map(slice, cuts, cuts[1:]))
    else:
        places = [np.flatnonzero(labels.codes == code) for code in first]
    return {str(labels.categories[int(code)]): rows for code, rows in zip(first, places, strict=True) if code >= 0}


def named_run(frame: pd.DataFrame, name: str, how: str = "--run") -> pd.DataFrame:
    runs = rows_by_name(frame["run"])
    if name not in runs:
        raise InputError(f"{_path(frame)} has no run named {name}. Choose with {how}: {listed(runs)}.")
    return frame.iloc[runs[name]].reset_index(drop=True) if len(runs) > 1 else frame


def one_run(frame: pd.DataFrame, name: str | None = None, *, how: str = "--run") -> pd.DataFrame:
    """The run to judge: the named one, the only one, or the latest that a logger keeps apart from those before."""
    runs = rows_by_name(frame["run"])
    chosen = name if name is not None else next(iter(runs)) if len(runs) == 1 else frame.attrs.get("latest")
    if chosen is None:
        raise InputError(
            f"{_path(frame)} holds {len(runs)} runs, or steps that start again, and nothing says which to judge. "
            f"Choose with {how}: {listed(runs)}. {_PHASES}"
        )
    run = named_run(frame, chosen, how)
    if doubt := frame.attrs.get("doubts", {}).get(chosen):
        raise InputError(f"{_path(frame)} can't be judged: {doubt}")
    if len(runs) > 1:
        note = f"It holds {len(runs)} runs ({listed(runs)}); run {chosen} is the one judged."
        finite = np.isfinite(frame["value"].to_numpy(float))
        if diverged := [other for other, rows in runs.items() if other != chosen and not finite[rows].all()]:
            note += f" Left out with values that are NaN or infinite: {listed(diverged)}."
        run.attrs["notes"] = [*frame.attrs.get("notes", []), note]
    return run


def _path(frame: pd.DataFrame) -> str:
    return str(frame.attrs.get("path", "The history"))


def metrics_in(frame: pd.DataFrame) -> list[str]:
    return list(frame["metric"].unique())


def listed(names: Iterable[object], most: int = 12) -> str:
    words = [str(name) for name in names]
    return ", ".join(words[:most]) + (f" and {len(words) - most} more" if len(words) > most else "")


def suggest(metric: str, known: Sequence[str], owner: str = "It has") -> str:
    close = [name for name in known if name.endswith(f"/{metric}")] or difflib.get_close_matches(metric, known, 1)
    return (f"Did you mean {close[0]}? " if close else "") + f"{owner}: {listed(known) or 'nothing'}."
