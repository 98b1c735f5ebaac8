"""A history as checks take it: a track of values per metric."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from instep.histories.frame import Floats, Rows, rows_by_name
from instep.histories.training import FILE, LOGGED, LOSS, PROBE


@dataclass(frozen=True)
class Track:
    """Sorted by step, which may repeat. Over several seeds the values are means."""

    steps: Floats
    values: Floats
    epochs: Floats
    finals: tuple[float, ...]  # each seed's last value
    source: str = ""

    def __len__(self) -> int:
        return len(self.steps)

    @property
    def axis(self) -> str:
        """What `steps` counts."""
        return "epoch" if self.source != PROBE and np.array_equal(self.steps, self.epochs) else "step"

    def at(self, places: Rows) -> "Track":
        return replace(self, steps=self.steps[places], values=self.values[places], epochs=self.epochs[places])

    def thinned(self, most: int) -> "Track":
        """Evenly spaced values, with the first and the last."""
        stride = -(-len(self) // most)
        return self.at(np.unique(np.append(np.arange(0, len(self), stride), len(self) - 1))) if stride > 1 else self

    def by_epoch(self, *, mean: bool) -> "Track":
        """Each epoch's mean or last value."""
        groups = pd.Series(self.values).groupby(np.floor(self.epochs))
        values = groups.agg(lambda epoch: epoch.to_numpy().mean() if mean else epoch.iloc[-1])
        epochs = values.index.to_numpy(float)
        finals = (float(values.iloc[-1]),) if mean else self.finals
        return replace(self, steps=epochs, values=values.to_numpy(float), epochs=epochs, finals=finals)


Tracks = dict[str, Track]


@dataclass(frozen=True)
class Counterpart:
    """A reference or a baseline, and the measured tracks in the form in which they compare with it."""

    name: str
    tracks: Tracks
    measured: Tracks
    absent: str = ""  # why there is nothing to compare with, and what to do about it
    notes: list[str] = field(default_factory=list)


def tracks_of(runs: Sequence[pd.DataFrame]) -> Tracks:
    """The tracks of one run, or of one run per seed. A metric that some seed lacks is left out."""
    each = [dict(each_track(run)) for run in runs]
    shared = [metric for metric in each[0] if all(metric in tracks for tracks in each)]
    return {metric: _mean([tracks[metric] for tracks in each]) for metric in shared}


def each_track(run: pd.DataFrame) -> Iterator[tuple[str, Track]]:
    """One at a time, as views of the frame where its order allows."""
    for metric, rows in rows_by_name(run["metric"]).items():
        steps, values, epochs = (
            np.asarray(run[column].to_numpy()[rows], float) for column in ("step", "value", "epoch")
        )
        if (steps[1:] < steps[:-1]).any():
            order = np.argsort(steps, kind="stable")
            steps, values, epochs = steps[order], values[order], epochs[order]
        source = run["source"].iloc[rows].iloc[0] if "source" in run else FILE
        yield metric, Track(steps, values, epochs, (values[-1],), source)


def _mean(seeds: list[Track]) -> Track:
    if len(seeds) == 1:
        return seeds[0]
    steps, first, places = np.unique(np.concatenate([seed.steps for seed in seeds]), True, True)
    means = np.bincount(places, np.concatenate([seed.values for seed in seeds])) / np.bincount(places)
    epochs = np.concatenate([seed.epochs for seed in seeds])[first]
    return Track(steps, means, epochs, tuple(seed.finals[0] for seed in seeds), seeds[0].source)


def as_logged(runs: Sequence[pd.DataFrame], foreign: Tracks) -> Tracks:
    """A training's tracks under the names and steps that another tool's log of it would have."""
    tracks = tracks_of([run.assign(step=run["label"].fillna(run["step"])) for run in runs])
    for name in [name for name in tracks if name.startswith(LOGGED)]:
        tracks[name.removeprefix(LOGGED)] = tracks.pop(name)
    for name, other in foreign.items():
        if (track := tracks.get(name)) is None or track.source == FILE:
            continue
        if np.array_equal(other.steps, other.epochs) and not np.isnan(track.epochs).any():
            track = track.by_epoch(mean=name == LOSS and track.source == PROBE)
            counted_here = True
        else:
            counted_here = track.source == PROBE
        if counted_here and track.steps[0] == 0 and other.steps[0] != 0:  # instep counts from 0, most logs from 1
            epochs = track.epochs + np.array_equal(track.steps, track.epochs)
            track = replace(track, steps=track.steps + 1, epochs=epochs)
        tracks[name] = track
    return tracks
