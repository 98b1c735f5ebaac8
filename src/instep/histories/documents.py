"""Histories that are one JSON document, told apart by their shape."""

from itertools import count
from typing import Any

import pandas as pd

from instep.histories import nvidia
from instep.histories.frame import UNNAMED, Series, Unreadable, grouped, listed, series_of, tidy
from instep.histories.records import from_records, number


def read_document(document: Any) -> pd.DataFrame:
    match document:
        case {"log_history": list(records)}:
            return _trainer_state(records, document)
        case {"metric_keys": list(), "metrics": dict()}:
            return nvidia.read(document)
        case {"instep": "baseline"}:
            from instep.histories.baseline_file import Baseline  # which is built on this package

            return Baseline.parse(document).as_history()
        case {"series": [{"raw": list()}, *_] as series}:
            columns = {str(one.get("label", UNNAMED)): one["raw"] for one in series}
            return _lists(columns, "a Turing change-point series")
        case [{"timestamp": _, "metrics": list()}, *_]:
            return _benchmark_results(document)
        case [dict(), *_]:
            return from_records(document, "a JSON list of records", [])
        case [[_, _, _], *_]:  # TensorBoard's download: wall time, step, value
            return from_records(({"step": step, UNNAMED: value} for _, step, value in document), "a JSON list", [])
        case [_, *_]:
            return _lists({UNNAMED: document}, "a JSON list")
        case dict() if document:
            return _mapping(document)
    raise Unreadable("it is JSON, but holds no values")


def _mapping(document: dict[str, Any]) -> pd.DataFrame:
    entries = [entry for entry in document.values() if isinstance(entry, dict)]
    if any("values" in entry and "step_interval" in entry for entry in entries):
        return _megatron(document)
    if any("Epochs to converge" in entry for entry in entries):
        raise Unreadable(
            "it holds MLPerf reference convergence points: where each seed's run stopped, and no values over steps. "
            "Give a run's log"
        )
    if {"verdict", "checks"} <= set(document):
        raise Unreadable("it is a result of instep, which holds verdicts. Give the run's folder")
    if columns := {name: entry for name, entry in document.items() if isinstance(entry, list)}:
        return _lists(columns, "JSON with a list per metric")
    if any(type(entry) in (int, float) for entry in document.values()):
        return from_records([document], "a JSON record", [])
    raise Unreadable(f"it is JSON with no metric's values over steps in it. Its keys are {listed(document, 5)}")


def _lists(columns: dict[str, list[Any]], kind: str) -> pd.DataFrame:
    rows = range(max(map(len, columns.values())))
    records = ({name: values[row] for name, values in columns.items() if row < len(values)} for row in rows)
    return from_records(records, kind, [])


def _trainer_state(records: list[dict[str, Any]], state: dict[str, Any]) -> pd.DataFrame:
    reached, planned = state.get("global_step"), state.get("max_steps")
    stopped = reached and planned and reached < planned
    notes = [f"It was saved at step {reached} of {planned}."] if stopped else []
    return from_records(records, "a Transformers trainer state", notes)


def _megatron(document: dict[str, Any]) -> pd.DataFrame:
    series: list[Series] = []
    not_run = 0
    for metric, entry in document.items():
        if not isinstance(entry, dict):
            continue
        values = entry["values"]
        if isinstance(values, list):
            values = dict(zip(count(int(entry["start_step"]), int(entry["step_interval"])), values, strict=False))
        ran = {float(step): float(value) for step, value in values.items() if value not in ("nan", None)}
        not_run += len(values) - len(ran)
        series.append(series_of(metric, ran, ran.values()))
    last = max((one.steps.max() for one in series if len(one.steps)), default=0)
    series += [series_of(name, [last], [bare]) for name in document if (bare := number(document[name])) is not None]
    notes = [f'{not_run} values are the text "nan", which marks a step that was not run; they were left out.']
    return tidy(series, "a file of Megatron's golden values", notes if not_run else [])


def _benchmark_results(results: list[dict[str, Any]]) -> pd.DataFrame:
    """Nyrkiö's format: a result per commit, in any order."""
    results = sorted(results, key=lambda result: result["timestamp"])
    points = [
        (metric["name"], place, number(metric["value"]))
        for place, result in enumerate(results)
        for metric in result["metrics"]
    ]
    frame = tidy(grouped(*zip(*points, strict=True)), "a benchmark history", ["Its steps number the results by time."])
    commits = {place: result.get("attributes", {}).get("git_commit", "") for place, result in enumerate(results)}
    return frame.assign(commit=frame["step"].map(commits))
