"""Logs in which a mark stands before each JSON record: MLPerf's and DLLogger's."""

import math
from array import array
from collections import defaultdict
from typing import Any

import numpy as np
import pandas as pd

from instep.histories.axes import steps_across_epochs
from instep.histories.frame import Series, Unreadable, tidy
from instep.histories.records import flat, number, parsed

MLPERF_MARK = ":::MLLOG "
DLLOGGER_MARK = "DLLL "
_MLPERF_AXES = ["samples_count", "step_num", "step", "epoch_num", "epoch_count"]


def _points() -> "array[float]":
    """Row, step, value and epoch, for one point after another. A million tuples would keep the collector busy."""
    return array("d")


def _series(metric: str, points: "array[float]") -> Series:
    rows, steps, values, epochs = np.array(points).reshape(-1, 4).T
    return Series(metric, rows.astype(np.intp), steps, values, epochs)


def read_mlperf(text: str) -> pd.DataFrame:
    """Events with a place in the training are values; the others are settings."""
    notes: list[str] = []
    points: dict[str, array[float]] = defaultdict(_points)
    axes = set()
    for row, event in enumerate(parsed(text, MLPERF_MARK, notes)):
        value, about = event.get("value"), event.get("metadata") or {}
        if value is None:
            if event.get("key") == "run_stop" and about.get("status", "success") != "success":
                notes.append(f"The run stopped with the status {about['status']}.")
            continue
        for axis in _MLPERF_AXES:
            if (step := about.get(axis)) is not None and step != []:
                break
        else:
            continue
        epoch = about.get("epoch_num", math.nan)
        if type(step) is list:  # [epoch, iteration]
            epoch, step = step[0] if len(step) > 1 else epoch, step[-1]
        if type(step) is not int and (step := number(step)) is None:
            continue
        axes.add(axis)
        for name, item in flat(value) if type(value) is dict else ((event["key"], value),):
            if type(item) is float or (item := number(item)) is not None:
                points[name].fromlist([row, step, item, math.nan if epoch is None else float(epoch)])
    if not points:
        raise Unreadable("it is an MLPerf log with settings only: no event has a value and a step")
    notes.append(f"Its steps are MLPerf's {' and '.join(sorted(axes))}.")
    series = [_series(metric, own) for metric, own in points.items()]
    for one in series:
        one.steps = steps_across_epochs(one.steps, one.epochs)
    return tidy(series, "an MLPerf log", notes)


def read_dllogger(text: str) -> pd.DataFrame:
    notes: list[str] = []
    points: dict[tuple[str, str], array[float]] = defaultdict(_points)
    places = array("d")  # each row's step and epoch
    row = 0
    for event in parsed(text, DLLOGGER_MARK, notes):
        place = event.get("step")
        if event.get("type") != "LOG" or place == "PARAMETER":
            continue
        scope, step, epoch = _dllogger_place(place)
        places.fromlist([step, epoch])
        for name, item in event["data"].items():
            if type(item) is float or (item := number(item)) is not None:
                points[name, scope].fromlist([row, step, item, epoch])
        row += 1
    if not points:
        raise Unreadable("it is a DLLogger log with parameters only")
    steps, epochs = np.array(places).reshape(-1, 2).T
    counted = ~np.isnan(steps)
    steps[counted] = steps_across_epochs(steps[counted], epochs[counted])
    # An epoch's or the whole run's figure stands at the last step before it, under a name of its own if need be.
    steps = np.asarray(pd.Series(steps if counted.any() else epochs).ffill().fillna(0), float)
    series: dict[str, Series] = {}
    for (name, scope), own in sorted(points.items()):
        metric = name if name not in series and scope in ("", "epoch", "final") else f"{name}/{scope}"
        one = series[metric] = _series(metric, own)
        one.steps = steps[one.rows]
    return tidy(list(series.values()), "a DLLogger log", notes)


def _dllogger_place(place: Any) -> tuple[str, float, float]:
    """Scope, step and epoch, from a number, [epoch, iteration, ...], [epoch], [] or a summary's name."""
    if type(place) in (int, float):
        return "", place, math.nan
    if type(place) is not list or (place and not isinstance(place[0], int)):
        return "final" if place is None else str(place), math.nan, math.nan
    if len(place) > 1 and type(place[1]) is int:
        return "", place[1], place[0]
    return ("epoch", math.nan, place[0]) if place else ("final", math.nan, math.nan)
