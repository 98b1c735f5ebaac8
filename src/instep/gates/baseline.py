"""What a case's baseline, instep's own or another tool's, gives each check to compare with."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from instep.gates.full_options import FullOptions
from instep.gates.scorecard import ACCEPT
from instep.gates.speed import Accepted
from instep.gates.timing import Timing
from instep.histories import nvidia
from instep.histories.baseline_file import Baseline, CaseBaseline
from instep.histories.frame import UNNAMED, listed, one_run
from instep.histories.read import read_history
from instep.histories.tracks import Counterpart, as_logged, tracks_of
from instep.histories.training import LOSS
from instep.records.trace import RankTrace
from instep.runs.stored_traces import read_traces


@dataclass(frozen=True)
class BaselineSource:
    """Holds one of `own`, `foreign` and `absent`."""

    path: Path
    own: CaseBaseline | None = None
    foreign: pd.DataFrame | None = field(default=None, compare=False)
    absent: str = ""

    @classmethod
    def of(cls, options: FullOptions) -> "BaselineSource | None":
        """None for a case without a baseline. Raises InputError if its file is there but can't be read."""
        if options.baseline is None or (path := options.baseline_path) is None:
            return None
        if not path.exists():
            return cls(path, absent=f"There is no baseline at {path} yet.\n{ACCEPT}")
        if (baseline := Baseline.load(path)) is None:
            history = read_history(path, pattern=options.baseline.pattern)
            return cls(path, foreign=one_run(history, how="`instep show FILE --csv --run NAME > NEW_FILE`"))
        baseline.conceal_as(options.case)
        if options.case not in baseline.cases:
            return cls(path, absent=f"{path.name} has no case {options.case}, only {listed(baseline.cases)}.\n{ACCEPT}")
        return cls(path, own=baseline.cases[options.case])

    @property
    def notes(self) -> list[str]:
        if self.foreign is not None:
            about = f"The baseline {self.path.name} is {self.foreign.attrs['format']}."
            return [" ".join([about, *self.foreign.attrs["notes"]])]
        if self.own is None:
            return []
        commit = f", at commit {self.own.origin.commit[:12]}" if self.own.origin.commit else ""
        return [f"The baseline is run {self.own.origin.run}{commit}, in {self.path.name}."]

    def traces(self) -> list[RankTrace]:
        trace = self.own and self.own.trace
        return read_traces(self.path.resolve().parent / trace.file, trace.sha256) if trace else []

    def curves(self, seeds: Sequence[pd.DataFrame]) -> Counterpart:
        if self.foreign is None:
            tracks = {metric: curve.track() for metric, curve in (self.own.curves if self.own else {}).items()}
            return Counterpart("baseline", tracks, tracks_of(seeds), self.absent, self.notes)
        tracks = {} if nvidia.cells_of(self.foreign) else tracks_of([self.foreign])
        shapes = {LOSS if metric == UNNAMED else metric: track for metric, track in tracks.items()}
        return Counterpart("baseline", tracks, as_logged(seeds, shapes), notes=self.notes)

    def speed(self, hardware: str, timing: Timing) -> Accepted:
        wanted = f"{timing.ranks} ranks at a batch of {timing.batch_size} each"
        if self.foreign is not None:
            cells = nvidia.cells_of(self.foreign)
            here = [rate for cell, rate in cells.items() if cell[1:] == (timing.ranks, timing.batch_size) and rate > 0]
            if len(here) != 1:
                known = listed(f"{cell.gpus}x{cell.batch_size}" for cell in cells) or "no throughput table"
                return Accepted(absent=f"The baseline lacks a throughput for {wanted}. It has: {known}.")
            return Accepted(throughput=here[0], notes=[*self.notes, "That file doesn't say what hardware it is from."])
        if self.own is None:
            return Accepted(absent=self.absent)
        for speed in self.own.speed:
            if speed.cell == (hardware, timing.ranks, timing.batch_size):
                note = f"The baseline's speed is from run {speed.run}, on {hardware}."
                figures = speed.model_dump(include={"throughput", "plain_throughput", "inference", "memory", "phases"})
                return Accepted(**figures, notes=[note])
        if self.own.speed and all(speed.hardware != hardware for speed in self.own.speed):
            others = listed(dict.fromkeys(speed.hardware for speed in self.own.speed))
            problem = f"The baseline's speeds belong to other hardware ({others}); this is {hardware}."
            return Accepted(absent=f"{problem}\n{ACCEPT} The other hardware's speeds are kept.")
        return Accepted(absent=f"The baseline lacks a throughput for {wanted}.\n{ACCEPT}")
