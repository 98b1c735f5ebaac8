"""Folders that hold a history: a logger's, a tracker's store, a trainer's output, or a run of instep."""

import os
import re
from collections.abc import Callable
from pathlib import Path

import pandas as pd

from instep.histories import events, mlflow
from instep.histories.frame import Series, Unreadable, joined, listed, stacked, tidy
from instep.records.store import CaseFolder

MAX_DEPTH = 6
MAX_FILES = 100_000
_RUN_FOLDER = re.compile(r"version_\d+|.*\d{2}[-_:]\d{2}[-_:]\d{2}.*|.*\d{8}[-_T]?\d{4,6}.*")
_LOOSE = {".csv", ".tsv", ".jsonl"}


def read_folder(folder: Path, read_file: Callable[[Path], pd.DataFrame]) -> pd.DataFrame:
    if (store := mlflow.read_store(folder)) is not None:
        return store
    files = _files(folder)

    def named(name: str) -> list[Path]:
        return [path for path in files if path.name == name]

    if found := named(CaseFolder(folder).history.name) or named("mlflow.db"):
        return read_file(_only(found, folder))
    if found := named("trainer_state.json"):
        # Each checkpoint holds the history so far, and the final state stands above them.
        checkpoints = [path for path in found if path.parent.name.startswith("checkpoint-")]
        homes = {path.parents[path in checkpoints] for path in found}
        final = [path for path in found if path not in checkpoints]
        return read_file(_only(found, folder) if len(homes) > 1 else (final or checkpoints)[-1])
    tables, logs = named("metrics.csv"), [path for path in files if "tfevents" in path.name]
    if tables or logs:
        return _logger_runs(folder, tables, logs, read_file)
    if loose := [path for path in files if path.suffix in _LOOSE] or files:
        return read_file(_only(loose, folder))
    raise Unreadable("the folder holds no files")


def natural_order(path: Path) -> list[tuple[int, str]]:
    """version_9 comes before version_10."""
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in re.split(r"(\d+)", str(path))]


def _files(folder: Path) -> list[Path]:
    files: list[Path] = []
    for parent, folders, names in os.walk(folder):
        deep = len(Path(parent).relative_to(folder).parts) >= MAX_DEPTH
        folders[:] = [] if deep else [name for name in folders if not name.startswith(".")]
        files += [Path(parent, name) for name in names if not name.startswith(".")]
        if len(files) > MAX_FILES:
            raise Unreadable(f"the folder holds more than {MAX_FILES:,} files. Name the one with the history")
    return sorted(files, key=natural_order)


def _only(files: list[Path], folder: Path) -> Path:
    if len(files) > 1:
        names = listed((path.relative_to(folder) for path in files), 6)
        raise Unreadable(f"the folder holds several files that may be the history. Name one: {names}")
    return files[0]


def _logger_runs(
    folder: Path, tables: list[Path], logs: list[Path], read_file: Callable[[Path], pd.DataFrame]
) -> pd.DataFrame:
    """A folder named version_N or for a time is a run. Those below it, such as train, go into its metrics' names."""
    frames = {table.parent: read_file(table) for table in tables}
    by_run: dict[Path, list[Path]] = {}
    for log in logs:
        inside = (parent for parent in log.parents if parent.is_relative_to(folder))
        by_run.setdefault(next((up for up in inside if _RUN_FOLDER.fullmatch(up.name)), folder), []).append(log)
    for run, own in by_run.items():
        if run not in frames and (frame := _event_run(own)) is not None:
            frames[run] = frame
    if not frames:
        raise Unreadable("its TensorBoard event files hold no scalars")
    if len(frames) == 1:
        return next(iter(frames.values()))
    versions = all(run.name.startswith("version_") for run in frames)
    # An event file's name begins with its time, which outlives a copy of the folder.
    started = {run: min(log.name for log in own) for run, own in by_run.items()}
    order = sorted(frames, key=lambda run: ("" if versions else started.get(run, ""), natural_order(run)))
    siblings = len({run.parent for run in frames}) == 1 and all(_RUN_FOLDER.fullmatch(run.name) for run in frames)
    return joined({run.relative_to(folder).as_posix(): frames[run] for run in order}, in_order=siblings)


def _event_run(logs: list[Path]) -> pd.DataFrame | None:
    top = Path(os.path.commonpath([log.parent.absolute() for log in logs]))
    notes: list[str] = []
    parts: list[pd.DataFrame] = []
    for parent in dict.fromkeys(log.parent for log in logs):
        series: list[Series] = events.read_series([log.read_bytes() for log in logs if log.parent == parent], notes)
        for one in series:
            one.metric = "/".join([*parent.absolute().relative_to(top).parts, one.metric])
        if series:
            parts.append(tidy(series, events.KIND))
        else:
            notes.append(f"The event files in {parent.name} hold no scalars.")
    if not parts:
        return None
    # Where one part has had more runs than another, it is their last runs that belong together.
    last = max(int(part["run"].iloc[-1]) for part in parts)
    doubts: dict[str, str] = {}
    for part in parts:
        names = {run: str(int(run) + last - int(part["run"].iloc[-1])) for run in part["run"].cat.categories}
        part["run"] = part["run"].cat.rename_categories(names)
        doubts |= {names[run]: doubt for run, doubt in part.attrs["doubts"].items()}
    frame = stacked(parts).sort_values("run", key=lambda runs: runs.astype(int), kind="stable", ignore_index=True)
    frame.attrs = {"format": events.KIND, "notes": notes, "latest": None if last else "0", "doubts": doubts}
    return frame
