"""Where a series changed its level."""

from dataclasses import dataclass
from itertools import pairwise
from statistics import median

import numpy as np

from instep.histories.frame import Floats

SETTLED = 3  # runs at a new level before it counts
NEARBY = 30  # runs on each side that give a change its size, so that a slow drift adds up to none
PENALTY = 6.0  # times the logarithm of the series' length, in units of its noise's variance


@dataclass(frozen=True)
class Change:
    place: int  # of the first value at the new level
    before: float
    after: float

    @property
    def size(self) -> float:
        return (self.after - self.before) / abs(self.before) if self.before else float(np.copysign(np.inf, self.after))


def level_changes(values: Floats, least: float) -> list[Change]:
    """The changes by at least the fraction `least`. Values that are not finite are passed over."""
    places = np.flatnonzero(np.isfinite(values))
    series = values[places]
    if len(series) < 2 * SETTLED or np.ptp(series) <= least * np.abs(series).min():
        return []
    scaled = np.log(series) if (series > 0).all() else series / np.abs(series).max()
    bounds = [0, *_breaks(scaled, least)]
    # Breaks that are too small go one by one, so that a small step can't hide a large one next to it.
    while len(bounds) > 2:
        changes = [
            Change(int(places[at]), median(series[start:at][-NEARBY:]), median(series[at:end][:NEARBY]))
            for (start, at), end in zip(pairwise(bounds), bounds[2:], strict=False)
        ]
        sizes = [abs(change.size) if change.after != change.before else 0.0 for change in changes]
        if min(sizes) >= least:
            return changes
        del bounds[1 + int(np.argmin(sizes))]
    return []


def _breaks(series: Floats, least: float) -> list[int]:
    """PELT, on a running median that has lost every spike of one or two runs but keeps its steps where they were."""
    import ruptures

    moves = np.abs(np.diff(series))
    # The upper quartile, as a metric with few distinct values mostly doesn't move at all.
    noise = max(float(np.quantile(moves, 0.75)) / 1.63, least / 10)
    padded = np.pad(series, SETTLED - 1, mode="edge")
    padded[: SETTLED - 1], padded[1 - SETTLED :] = (
        np.median(series[: 2 * SETTLED]),
        np.median(series[-2 * SETTLED + 1 :]),
    )
    smooth = np.median(np.lib.stride_tricks.sliding_window_view(padded, 2 * SETTLED - 1), axis=1)
    search = ruptures.KernelCPD("linear", min_size=SETTLED).fit((smooth - smooth.mean()) / noise)
    return [int(end) for end in search.predict(pen=PENALTY * np.log(len(series)))]
