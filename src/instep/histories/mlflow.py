"""MLflow's two local stores, read without MLflow: a folder such as mlruns, and an SQLite file such as mlflow.db."""

import contextlib
import os
import re
import sqlite3
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from instep.histories.frame import Unreadable, grouped, joined, tidy
from instep.text import decode

KIND = "an MLflow store"
_COLUMNS = ["timestamp", "value", "step"]
_DATABASE = "mlflow.db"
_ROOTS = ("mlruns", "mlartifacts")
_ARTIFACTS = "*/" + "[0-9a-f]" * 32 + "/artifacts"


class _Run(NamedTuple):
    start: int
    id: str
    experiment: str
    name: str
    points: pd.DataFrame


def read_store(folder: Path) -> pd.DataFrame | None:
    """None for a folder that is none of MLflow's. Beside a database, mlruns holds artifacts and older runs only."""
    folder = Path(os.path.abspath(folder))
    root = next((up for up in (folder, *folder.parents[:2]) if up.name in _ROOTS), None)
    folders = _run_folders(folder)
    if not folders and not root:
        return None
    runs = {run.id: run for run in _from_folders(folders)}
    if (database := (root.parent if root else folder) / _DATABASE).is_file():
        inside = folder.relative_to(root).parts if root else ()
        stored, deleted = _from_database(database)
        runs |= {run.id: run for run in stored if (run.experiment, run.id)[: len(inside)] == inside}
        runs = {name: run for name, run in runs.items() if name not in deleted}
    elif root and not folders:
        if not any(root.glob(_ARTIFACTS)):
            return None
        raise Unreadable(f"it holds MLflow's artifacts, and no metrics. Name the {_DATABASE} that has those")
    return _joined(list(runs.values()))


def _run_folders(folder: Path) -> list[Path]:
    """The runs of a store, of one of its experiments, or the run that `folder` is."""
    found = (path.parent for depth in range(4) for path in folder.glob("*/" * depth + "meta.yaml"))
    return [run for run in found if (run / "metrics").is_dir() and not {".trash", "models"} & set(run.parts[-3:-1])]


def _from_folders(runs: list[Path]) -> list[_Run]:
    started = []
    for run in runs:
        about = dict(re.findall(r"(?m)^(\w+): *'?(.*?)'?\s*$", decode((run / "meta.yaml").read_bytes())))
        files = sorted(path for path in (run / "metrics").rglob("*") if path.is_file() and path.stat().st_size)
        if files and about.get("lifecycle_stage") != "deleted":
            points = pd.concat(_metric_file(path, run / "metrics") for path in files)
            start, name = int(about.get("start_time", 0)), about.get("run_name", "")
            started.append(_Run(start, run.name, run.parent.name, name, points))
    return started


def _metric_file(path: Path, metrics: Path) -> pd.DataFrame:
    # A line may go on to name a data set.
    points = pd.read_csv(path, sep=" ", names=_COLUMNS, usecols=range(3), dtype=str).astype(float)
    return points.assign(key=path.relative_to(metrics).as_posix())


def read_database(path: Path) -> pd.DataFrame:
    return _joined(_from_database(path)[0])


def _from_database(path: Path) -> tuple[list[_Run], set[str]]:
    """The runs, and the ids of the deleted ones."""
    try:
        with contextlib.closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as database:
            runs = pd.read_sql("SELECT * FROM runs", database).to_dict("records")
            points = pd.read_sql("SELECT run_uuid, key, timestamp, value, step, is_nan FROM metrics", database)
    except (sqlite3.Error, pd.errors.DatabaseError) as error:
        raise Unreadable(f"{path.name} is no readable MLflow store ({error})") from None
    # The store keeps NaN as a flag, and infinity as the largest float.
    values = points["value"].astype(float).mask(points["is_nan"].astype(bool))
    points["value"] = values.mask(values.abs() >= np.finfo(float).max, np.copysign(np.inf, values))
    active = {run["run_uuid"]: run for run in runs if run["lifecycle_stage"] == "active"}
    found = [
        _Run(int(np.nan_to_num(run["start_time"] or 0)), str(name), str(run.get("experiment_id")), run["name"], own)
        for name, own in points.groupby("run_uuid")
        if (run := active.get(name))
    ]
    return found, {run["run_uuid"] for run in runs} - set(active)


def _joined(runs: list[_Run]) -> pd.DataFrame:
    if not runs:
        raise Unreadable(f"it is {KIND}, but no run in it has a metric")
    names = [run.name for run in runs]
    frames = {}
    for run in sorted(runs, key=lambda run: (run.start, run.id)):
        points = run.points.sort_values(["step", "timestamp"], kind="stable")
        label = run.name if isinstance(run.name, str) and run.name and names.count(run.name) == 1 else run.id
        frames[label] = tidy(grouped(points["key"], points["step"], points["value"]), KIND)
    return joined(frames, in_order=True)
