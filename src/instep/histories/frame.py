"""The tidy frame that every reader gives: a row per value, with the columns metric, step, value, epoch and run."""

import difflib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from instep.errors import InputError

COLUMNS = ["metric", "step", "value", "epoch", "run"]
UNNAMED = "value"  # the metric of a file that names none

Floats = NDArray[np.float64]
Rows = NDArray[np.intp]


class Unreadable(Exception):
    """Why a history can't be read. `read_history` adds the file's name."""


@dataclass
class Series:
    """One metric's values, in the order in which they were written."""

    metric: str
    rows: Rows  # each value's place in the file
    steps: Floats
    values: Floats
    epochs: Floats | None = None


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
    """Runs that were appended to one file are told apart; within a run, values are sorted by metric and step."""
    series = sorted((one for one in series if len(one.values)), key=lambda one: one.metric)
    if not series:
        raise Unreadable(f"it is {kind}, but holds no values")
    steps = np.concatenate([one.steps for one in series])
    if not (np.abs(steps) < 2**53).all():
        raise Unreadable("a step is not a finite number below 2**53")
    starts = _restarts(series, by_epoch)
    runs = np.searchsorted(starts, np.concatenate([one.rows for one in series]), side="right")
    codes = np.repeat(np.arange(len(series)), [len(one.values) for one in series])
    epochs = [np.full(len(one.steps), np.nan) if one.epochs is None else one.epochs for one in series]
    order = np.lexsort((steps, codes, runs))
    frame = pd.DataFrame(
        {
            "metric": pd.Index([one.metric for one in series]).take(codes[order]),
            "step": steps[order].astype(np.int64) if (steps % 1 == 0).all() else steps[order],
            "value": np.concatenate([one.values for one in series])[order],
            "epoch": (steps if by_epoch else np.concatenate(epochs))[order],
            "run": pd.Index([str(number) for number in range(len(starts) + 1)]).take(runs[order]),
        }
    )
    frame.attrs = {"format": kind, "notes": list(notes), "latest": str(len(starts))}
    return frame


def _restarts(series: Sequence[Series], by_epoch: bool) -> list[int]:
    """The rows at which a new run begins. One that falls back only part of the way has resumed: it is the same run."""
    gaps = []
    for one in series:
        moves = np.diff(one.steps)
        if (moves > 0).all() or not pd.Series(one.steps).duplicated().any():
            continue
        at_start = one.steps[1:] <= one.steps[0]
        fell = at_start & (moves < 0)
        if by_epoch and (moves > 0).any() and not (moves[~at_start] == 0).any():
            fell = at_start  # a row per epoch, and some run ended after its first
        gaps += [(int(one.rows[place + 1]), int(one.rows[place])) for place in np.flatnonzero(fell)]
    starts: list[int] = []
    for row, previous in sorted(gaps):
        if not starts or starts[-1] <= previous:
            starts.append(row)
    return starts


def steps_across_epochs(steps: Floats, epochs: Floats | None) -> Floats:
    """Steps that start again in every epoch, counted on from one epoch to the next. Others stay as they are."""
    if epochs is None or len(steps) < 2:
        return steps
    turns = np.flatnonzero(np.diff(np.floor(epochs)) > 0)
    if not len(turns) or not (steps[turns + 1] < steps[turns]).all():
        return steps
    jumps = np.zeros(len(steps))
    jumps[turns + 1] = steps[turns] + (steps[turns + 1] == 0)
    offsets = np.cumsum(jumps)
    new_run = np.diff(epochs, prepend=epochs[0]) < 0
    counted: Floats = steps + offsets - np.maximum.accumulate(np.where(new_run, offsets, 0))
    return counted


def joined(runs: dict[str, pd.DataFrame], *, in_order: bool) -> pd.DataFrame:
    """Named runs in one frame. Unless they are `in_order` of time, none of them is the latest."""
    parts, notes = [], []
    for name, frame in runs.items():
        appended = frame["run"].nunique() > 1
        parts.append(frame.assign(run=name + "/" + frame["run"] if appended else name))
        notes += frame.attrs["notes"]
    whole = pd.concat(parts, ignore_index=True)
    latest = whole["run"].iloc[-1] if in_order or len(runs) == 1 else None
    whole.attrs = {"format": parts[-1].attrs["format"], "notes": list(dict.fromkeys(notes)), "latest": latest}
    return whole


def one_run(frame: pd.DataFrame, name: str | None = None, *, how: str = "--run") -> pd.DataFrame:
    """The named run, or else the latest."""
    names = list(frame["run"].unique())
    chosen = frame.attrs.get("latest") if name is None else name
    if chosen not in names:
        problem = f"holds {len(names)} runs" if name is None else f"has no run named {name}"
        raise InputError(f"{frame.attrs.get('path', 'The history')} {problem}. Choose with {how}: {listed(names)}.")
    if len(names) == 1:
        return frame
    run = frame[frame["run"] == chosen].reset_index(drop=True)
    if name is None:
        note = f"It holds {len(names)} runs ({listed(names)}); run {chosen} is the one judged."
        run.attrs["notes"] = [*frame.attrs["notes"], note]
    return run


def metrics_in(frame: pd.DataFrame) -> list[str]:
    return list(frame["metric"].unique())


def listed(names: Iterable[object], most: int = 12) -> str:
    words = [str(name) for name in names]
    return ", ".join(words[:most]) + (f" and {len(words) - most} more" if len(words) > most else "")


def suggest(metric: str, known: Sequence[str], owner: str = "It has") -> str:
    close = [name for name in known if name.endswith(f"/{metric}")] or difflib.get_close_matches(metric, known, 1)
    return (f"Did you mean {close[0]}? " if close else "") + f"{owner}: {listed(known) or 'nothing'}."
