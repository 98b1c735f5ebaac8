"""Collects the histories of a case's full runs into one frame, and stores it with the figures that outlive it."""

import io
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from instep.errors import InputError
from instep.gates.full_runs import FullRuns
from instep.gates.phases import usual_phases
from instep.gates.speed import inference_throughput, plain_throughputs, throughput
from instep.gates.timing import MIN_TIMED_STEPS, Timing
from instep.histories import read
from instep.histories.frame import COLUMNS
from instep.histories.names import is_setting, measures_machine
from instep.histories.tracks import tracks_of
from instep.histories.training import history_of, written_history
from instep.records.folders import write_whole
from instep.records.setups import Training
from instep.records.store import CaseFolder
from instep.runs.measured import Measured


@dataclass
class Histories:
    runs: FullRuns
    frame: pd.DataFrame  # a row per value: metric, step, value, epoch, and run, which names the side and seed
    seeds: dict[str, list[pd.DataFrame]]  # by side
    unread: dict[str, str]  # by side: why the history that the case names could not be read
    notes: list[str] = field(default_factory=list)  # on what reading those histories left out

    @property
    def candidate(self) -> Training:
        return self.runs.candidate.seeds[0]

    @property
    def reference(self) -> Training | None:
        return next(iter(self.runs.reference.seeds), None)


def collect(runs: FullRuns, folder: CaseFolder) -> Histories:
    seeds: dict[str, list[pd.DataFrame]] = {side.name: [] for side in runs.sides}
    unread: dict[str, str] = {}
    notes: list[str] = []
    for side in runs.sides:
        for place, training in enumerate(side.seeds):
            written = None
            try:
                if (history := runs.options.history) and training.ok:
                    written = written_history(training, history.path, history.pattern)
                    notes += [f"The {side.name}'s history: {note}" for note in written.attrs["notes"]]
            except InputError as error:
                unread.setdefault(side.name, str(error))
            name = f"{side.name}-seed-{training.setup.seed}" if place else side.name
            seeds[side.name].append(history_of(training, written).assign(run=name)[[*COLUMNS, "source", "label"]])
    frame = pd.concat([*seeds["candidate"], *seeds["reference"]], ignore_index=True)
    frame.attrs = {"version": read.FORMAT, "format": "a history of instep", "notes": [], "latest": "candidate"}
    frame.to_parquet(stored := io.BytesIO())
    write_whole(folder.history, stored.getvalue())
    if all(training.ok for training in runs.candidate.seeds):
        _measured(runs, seeds["candidate"]).write(folder.measured)
    return Histories(runs, frame, seeds, unread, list(dict.fromkeys(notes)))


def _measured(runs: FullRuns, seeds: list[pd.DataFrame]) -> Measured:
    finals = {
        metric: float(np.mean(track.finals)) if np.isfinite(track.values).all() else None
        for metric, track in tracks_of(seeds).items()
        if not (measures_machine(metric) or is_setting(metric))
    }
    first = runs.candidate.seeds[0]
    return Measured(
        case=runs.options.case,
        baseline=str(runs.baseline.path) if runs.baseline else None,
        hardware=runs.hardware,
        versions=first.traces[0].header.versions if first.traces else {},
        seeds=[training.setup.seed for training in runs.candidate.seeds],
        finals=finals,
        # Without a speed check, other cases may have been training beside this one.
        speed=_speed_figures(runs.timings.ours) if runs.options.speed else {},
    )


def _speed_figures(timings: list[Timing]) -> dict[str, Any]:
    if not timings or min(len(timing.seconds) for timing in timings) < MIN_TIMED_STEPS:
        return {}
    inference, memory = inference_throughput(timings), [timing.memory for timing in timings if timing.memory]
    return {
        "ranks": timings[0].ranks,
        "batch_size": timings[0].batch_size,
        "throughput": float(f"{throughput(timings).value:.5g}"),
        "plain_throughput": float(f"{np.median(plain_throughputs(timings)):.5g}"),
        "inference": float(f"{inference.value:.5g}") if inference else None,
        "memory": int(np.median(memory)) if memory else None,
        "phases": {phase: float(f"{seconds:.4g}") for phase, seconds in usual_phases(timings).items()},
        "repeats": len(timings),
    }
