"""A finished run's figures in NVIDIA's two formats."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from instep.errors import InputError
from instep.histories import nvidia
from instep.histories.frame import listed
from instep.histories.training import PROBE
from instep.runs.accept import RunCase


def nvidia_throughput(cases: Sequence[RunCase], *, inference: bool = False) -> dict[str, Any]:
    cells: dict[nvidia.Cell, float] = {}
    for case in cases:
        if (speed := case.speed()) and (rate := speed.inference if inference else speed.throughput):
            if (cell := nvidia.Cell(nvidia.THROUGHPUT, speed.ranks, speed.batch_size)) in cells:
                raise InputError(f"Two cases measured {cell}, and the file holds one. Choose with --case.")
            cells[cell] = rate
    if not cells:
        raise InputError("No case of this run measured that throughput. That takes a speed check.")
    return nvidia.throughput_document(cells, cases[0].origin.suite)


def nvidia_curves(cases: Sequence[RunCase]) -> dict[str, Any]:
    if len(cases) > 1:
        raise InputError(f"A curve file holds one case. Choose with --case: {listed(case.name for case in cases)}.")
    (case,) = cases
    curves: dict[str, list[float | None]] = {}
    for metric, track in case.tracks().items():
        if np.isfinite(track.epochs).all() and np.isfinite(track.values).all():
            epochs = track.by_epoch(mean=track.source == PROBE)
            by_epoch = dict(zip(epochs.steps.tolist(), epochs.values.tolist(), strict=True))
            curves[metric] = [by_epoch.get(epoch) for epoch in range(int(max(by_epoch)) + 1)]
    if not curves:
        raise InputError(f"Case {case.name} has no curves by epoch.")
    return nvidia.curves_document(curves, case.name, case.origin.ranks, case.measured.speed.get("batch_size"))
