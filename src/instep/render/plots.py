"""Plots as data URIs, so that a page needs no other file."""

import base64
import io
import threading
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from instep.records.results import CheckResult, Curve, GapMap
from instep.render.words import printable

MAX_METRICS = 6
MAX_POINTS = 2000
MAX_TENSORS = 30
_DRAWING = threading.Lock()  # cases run side by side, and matplotlib's font cache is not safe for threads


@dataclass(frozen=True)
class Plot:
    caption: str
    uri: str


def plots_of(check: CheckResult) -> list[Plot]:
    with _DRAWING:
        return list(_plots(check))


def _plots(check: CheckResult) -> Iterator[Plot]:
    if check.gaps and check.gaps.tensors and any(check.gaps.ratios):
        if any(ratio > 1 for ratio in check.gaps.worst().values()):
            yield _by_depth(check.gaps, next(filter(None, (finding.module for finding in check.findings)), None))
        yield _gap_map(check.gaps)
    faults = {finding.metric for finding in check.findings if finding.severity == "fault"}
    metrics = sorted(dict.fromkeys(curve.metric for curve in check.curves), key=lambda name: name not in faults)
    for metric in metrics[:MAX_METRICS]:
        yield _curves(metric, [curve for curve in check.curves if curve.metric == metric])


def _curves(metric: str, curves: list[Curve]) -> Plot:
    """The curves, and beside them their gap where there are two: close curves would hide it."""
    paired = len(curves) == 2 and curves[0].steps == curves[1].steps and len(curves[0].steps) > 1
    figure = Figure(figsize=(8, 2.8), layout="constrained")
    axes = figure.add_subplot(1, 2 if paired else 1, 1)
    lines = []
    for number, curve in enumerate(curves):
        steps, values = _thinned(curve.steps, curve.values)
        lines += axes.plot(steps, values, "--" if number % 2 else "-", marker="o" if len(steps) < 30 else "", ms=3)
    axes.legend(lines, [_label(curve.label) for curve in curves], frameon=False)
    axes.set(title=_label(metric))
    for step, mark in curves[0].marks.items():
        axes.axvline(step - 0.5, color="C3", linestyle="--", linewidth=1)
        axes.text(step, 0.98, _label(mark), transform=axes.get_xaxis_transform(), rotation=90, va="top", color="C3")
    if paired:
        with np.errstate(invalid="ignore"):
            gap = np.abs(np.subtract(curves[0].values, curves[1].values))
        beside = figure.add_subplot(1, 2, 2)
        beside.plot(*_thinned(curves[0].steps, gap.tolist()), ".", color="0.3", ms=4)
        beside.set(title="absolute gap", ylim=(0, None))
    for each in figure.axes:
        each.set_xlabel(curves[0].axis)
        each.xaxis.set_major_locator(MaxNLocator(integer=True, nbins=6))
        each.spines[["top", "right"]].set_visible(False)
    return Plot(f"{metric} by {curves[0].axis}", as_uri(figure))


def _thinned(steps: list[float], values: list[float]) -> tuple[list[float], list[float]]:
    """Keeps each stretch's least and greatest value, so that a spike survives."""
    if len(steps) <= MAX_POINTS:
        return steps, values
    array = np.asarray(values, dtype=float)
    stretches = np.array_split(np.arange(len(array)), MAX_POINTS // 2)
    kept = sorted({int(part[pick(array[part])]) for part in stretches for pick in (np.argmin, np.argmax)})
    return [steps[index] for index in kept], [values[index] for index in kept]


def _as_array(gaps: GapMap) -> NDArray[np.float64]:
    ratios = np.full((len(gaps.tensors), max(map(len, gaps.ratios))), np.nan)
    for row, values in zip(ratios, gaps.ratios, strict=True):
        row[: len(values)] = values
    return ratios


def _by_depth(gaps: GapMap, module: str | None) -> Plot:
    """A fault of the backward pass shows as a step: the layers behind it are within their limits."""
    ratios = _as_array(gaps)
    step = int(np.flatnonzero((ratios > 1).any(axis=0))[0])
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.add_subplot()
    values = np.clip(ratios[:, step], 1e-4, 1e6)
    axes.scatter(range(len(values)), values, s=14, c=np.where(values > 1, "C3", "C0"))
    axes.axhline(1, color="0.4", linestyle="--", linewidth=1)
    if module and (inside := [place for place, name in enumerate(gaps.tensors) if name.startswith(f"{module}.")]):
        axes.axvspan(inside[0] - 0.5, inside[-1] + 0.5, color="C1", alpha=0.2, label=_label(module))
        axes.legend(frameon=False)
    ticks = range(0, len(values), -(-len(values) // 16))
    axes.set_xticks(ticks, [_label(gaps.tensors[tick]) for tick in ticks], rotation=40, ha="right", fontsize=7)
    axes.set(yscale="log", ylabel="gap / limit", title=f"Gradient gap by depth, in step {step}")
    axes.spines[["top", "right"]].set_visible(False)
    return Plot("Each tensor's gap in the first step that has one, in the model's order", as_uri(figure))


def _gap_map(gaps: GapMap) -> Plot:
    ratios = _as_array(gaps)
    worst_first = np.argsort(-np.nan_to_num(ratios, nan=0.0).max(axis=1), kind="stable")
    shown = np.sort(worst_first[:MAX_TENSORS])
    figure = Figure(figsize=(8, 1.4 + 0.2 * max(len(shown), 5)), layout="constrained")
    axes = figure.add_subplot()
    image = axes.imshow(
        np.clip(ratios[shown], 1e-3, 1e3),
        norm=LogNorm(1e-3, 1e3),
        cmap=colormaps["RdBu_r"].with_extremes(bad="0.6"),
        aspect="auto",
        interpolation="nearest",
    )
    axes.set_yticks(range(len(shown)), [_label(gaps.tensors[row]) for row in shown], fontsize=8)
    axes.set(xlabel="step", title="Gradient gap by step and tensor")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.colorbar(image, label="gap / limit")
    caption = "The gradient's gap as a multiple of its limit: blue is within it, red beyond, grey had no gradient"
    if len(shown) < len(gaps.tensors):
        caption += f" (the worst {len(shown)} of {len(gaps.tensors)} tensors)"
    return Plot(caption, as_uri(figure))


def _label(text: str) -> str:
    """Short, and never read as mathematics."""
    text = printable(text)
    return (text if len(text) <= 48 else "…" + text[-47:]).replace("$", r"\$")


def as_uri(figure: Figure) -> str:
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=96)
    return "data:image/png;base64," + base64.b64encode(picture.getvalue()).decode()
