"""The two JSON formats of NVIDIA's DeepLearningExamples QA: curves by epoch, and throughput by GPUs and batch size."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd

from instep.histories.frame import Unreadable, grouped, listed, series_of, tidy

THROUGHPUT = "images_per_second"


class Cell(NamedTuple):
    metric: str
    gpus: int
    batch_size: int  # on each GPU

    def __str__(self) -> str:
        return f"{self.metric}, {self.gpus} GPU{'s' * (self.gpus != 1)}, batch {self.batch_size}"


def read(document: dict[str, Any]) -> pd.DataFrame:
    curves = any(isinstance(entry, list) for entry in document["metrics"].values())
    return _read_curves(document) if curves else _read_throughput(document)


def _read_curves(document: dict[str, Any]) -> pd.DataFrame:
    series, notes = [], []
    for metric, values in document["metrics"].items():
        epochs = [epoch for epoch, value in enumerate(values) if value is not None]
        series.append(series_of(metric, epochs, (float(values[epoch]) for epoch in epochs)))
        whole = [epoch for epoch in epochs if type(values[epoch]) is int]
        if 0 < len(whole) < len(epochs) / 2:
            notes.append(
                f"{metric} is a whole number among fractions at epochs {listed(whole, 20)}. "
                "If those were set by hand, a margin means little there."
            )
    if absent := [metric for metric in document["metric_keys"] if not document["metrics"].get(metric)]:
        notes.append(f"Its header promises metrics that it lacks: {listed(absent)}.")
    return tidy(series, "an NVIDIA curve file", notes, by_epoch=True)


def _read_throughput(document: dict[str, Any]) -> pd.DataFrame:
    cells = {
        Cell(metric, int(gpus), int(batch)): float(value)
        for gpus, batches in document["metrics"].items()
        for batch, values in batches.items()
        for metric, value in values.items()
        if value is not None
    }
    if not cells:
        raise Unreadable("it is an NVIDIA throughput file without a single cell")
    promised = [
        Cell(metric, int(gpus), int(batch))
        for metric in document["metric_keys"]
        for gpus in document.get("ngpus", [])
        for batch in document.get("bs", [])
    ]
    absent = [f"{cell.gpus}x{cell.batch_size}" for cell in promised if cell not in cells]
    note = f"Its header promises {len(absent)} cells that it lacks (GPUs x batch size): {listed(absent, 20)}."
    return cells_frame(cells, "an NVIDIA throughput file", [note] if absent else [])


def cells_frame(cells: Mapping[Cell, float], kind: str, notes: Iterable[str] = ()) -> pd.DataFrame:
    """A tidy frame with the further columns `gpus` and `batch_size`. Every step is 0."""
    metrics, gpus, batch_sizes = zip(*sorted(cells), strict=True)
    frame = tidy(grouped(metrics, [0] * len(cells), [cells[cell] for cell in sorted(cells)]), kind, notes)
    return frame.assign(gpus=gpus, batch_size=batch_sizes)


def cells_of(frame: pd.DataFrame) -> dict[Cell, float]:
    """Empty for a history over steps."""
    if "gpus" not in frame:
        return {}
    return dict(zip(map(Cell, frame["metric"], frame["gpus"], frame["batch_size"]), frame["value"], strict=True))


def throughput_document(cells: Mapping[Cell, float], model: str) -> dict[str, Any]:
    metrics: dict[str, dict[str, dict[str, float]]] = {}
    for cell in sorted(cells):
        metrics.setdefault(str(cell.gpus), {}).setdefault(str(cell.batch_size), {})[cell.metric] = cells[cell]
    return {
        "model": model,
        "ngpus": sorted({cell.gpus for cell in cells}),
        "bs": sorted({cell.batch_size for cell in cells}),
        "metric_keys": sorted({cell.metric for cell in cells}),
        "metrics": metrics,
    }


def curves_document(
    curves: Mapping[str, Sequence[float | None]], model: str, gpus: int, batch: int | None
) -> dict[str, Any]:
    return {
        "model": model,
        "ngpus": [gpus],
        "bs": [batch] if batch else [],
        "metric_keys": list(curves),
        "metrics": dict(curves),
    }
