"""MLflow's two local stores, read without MLflow: a folder such as mlruns, and an SQLite file such as mlflow.db."""

import contextlib
import re
import sqlite3
from pathlib import Path

import numpy as np
import pandas as pd

from instep.histories.frame import Unreadable, grouped, joined, tidy
from instep.text import decode

KIND = "an MLflow store"
_COLUMNS = ["timestamp", "value", "step"]


def runs_in(folder: Path) -> list[Path]:
    """The runs of a store, of one of its experiments, or the run that `folder` is."""
    found = (path.parent for depth in range(4) for path in folder.glob("*/" * depth + "meta.yaml"))
    return [run for run in found if (run / "metrics").is_dir() and not {".trash", "models"} & set(run.parts[-3:-1])]


def read_folders(runs: list[Path]) -> pd.DataFrame:
    started = []
    for run in runs:
        about = dict(re.findall(r"(?m)^(\w+): *'?(.*?)'?\s*$", decode((run / "meta.yaml").read_bytes())))
        files = sorted(path for path in (run / "metrics").rglob("*") if path.is_file() and path.stat().st_size)
        if files and about.get("lifecycle_stage") != "deleted":
            points = pd.concat(_metric_file(path, run / "metrics") for path in files)
            started.append((int(about.get("start_time", 0)), run.name, about.get("run_name", ""), points))
    return _joined(started)


def _metric_file(path: Path, metrics: Path) -> pd.DataFrame:
    # A line may go on to name a data set.
    points = pd.read_csv(path, sep=" ", names=_COLUMNS, usecols=range(3), dtype=str).astype(float)
    return points.assign(key=path.relative_to(metrics).as_posix())


def read_database(path: Path) -> pd.DataFrame:
    try:
        with contextlib.closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as database:
            runs = database.execute("SELECT start_time, run_uuid, name FROM runs WHERE lifecycle_stage = 'active'")
            found = {run: (start or 0, name) for start, run, name in runs}
            points = pd.read_sql("SELECT run_uuid, key, timestamp, value, step, is_nan FROM metrics", database)
    except (sqlite3.Error, pd.errors.DatabaseError) as error:
        raise Unreadable(f"it is an SQLite file, but no readable MLflow store ({error})") from None
    # The store keeps NaN as a flag, and infinity as the largest float.
    values = points["value"].astype(float).mask(points["is_nan"].astype(bool))
    points["value"] = values.mask(values.abs() >= np.finfo(float).max, np.copysign(np.inf, values))
    groups = ((str(run), own) for run, own in points.groupby("run_uuid") if run in found)
    return _joined([(found[run][0], run, found[run][1], own) for run, own in groups])


def _joined(runs: list[tuple[int, str, str, pd.DataFrame]]) -> pd.DataFrame:
    """`runs` holds each one's start, id, name and values."""
    if not runs:
        raise Unreadable(f"it is {KIND}, but no run in it has a metric")
    names = [name for _, _, name, _ in runs]
    frames = {}
    for _, run, name, points in sorted(runs, key=lambda run: run[:2]):
        points = points.sort_values(["step", "timestamp"], kind="stable")
        label = name if name and names.count(name) == 1 else run
        frames[label] = tidy(grouped(points["key"], points["step"], points["value"]), KIND)
    return joined(frames, in_order=True)
