"""Records what crosses the layers' boundaries in one step."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from typing import Any

import numpy as np

from instep.probe.keras.adapter.replicas import Replica
from instep.probe.keras.events import Crossed, StepWritten
from instep.probe.session import Session
from instep.records.computation import MASKED, PROJECTIONS, Boundary, Computation, Rows
from instep.records.folders import write_whole
from instep.records.trace import pack


def install(session: Session) -> None:
    first, last = session.plan.observed.computation
    ended: Counter[Replica] = Counter()
    records: dict[Replica, Computation] = defaultdict(Computation)

    def crossed(event: Crossed) -> None:
        if first <= ended[event.replica] <= last:
            rows = _sketch_rows(event.values, may_be_masked=not event.is_gradient)
            boundary = Boundary(event.layer, event.parent, event.leaves, event.place, rows, event.is_gradient)
            records[event.replica].boundaries.append(boundary)

    def step_written(event: StepWritten) -> None:
        if ended[event.replica] == last:
            path = session.files.message("computation", event.replica.recorder.rank)
            write_whole(path, json.dumps(records[event.replica].to_json()))
        ended[event.replica] += 1

    session.events.on(Crossed, crossed)
    session.events.on(StepWritten, step_written)


def _sketch_rows(tensor: Any, *, may_be_masked: bool) -> Rows:
    values = np.nan_to_num(np.atleast_1d(tensor).astype(np.float64)).clip(-1e18, 1e18)
    values = np.where(values < MASKED, -1.0, values) if may_be_masked else values
    by_axis = [
        pack((rows @ np.random.RandomState(axis).randn(rows.shape[1], PROJECTIONS)).ravel().tolist())
        for axis, length in enumerate(values.shape)
        for rows in [np.moveaxis(values, axis, 0).reshape(length, values.size // max(1, length))]
    ]
    return Rows(list(values.shape), float(np.linalg.norm(values)), by_axis)
