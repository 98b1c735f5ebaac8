"""Where the time of a slow step went, and on which rank."""

from collections.abc import Sequence
from statistics import fmean, median
from typing import NamedTuple

from instep.gates.timing import PhaseSeconds, Timing
from instep.records.trace import Phase

_WITH_WAITING = {Phase.COMMUNICATION, Phase.BACKWARD_AND_COMMUNICATION, Phase.IN_GRAPH}
_STANDS_OUT = 0.05  # of a step


class Whereabouts(NamedTuple):
    """Of a slow step's time."""

    lines: Sequence[str] = ()
    slow_ranks: Sequence[int] = ()


def usual_phases(repeats: Sequence[Timing], rank: int | None = None) -> PhaseSeconds:
    """The mean over the repeats, of one rank or of all."""
    spent = [phases for timing in repeats for own, phases in timing.phases.items() if rank in (None, own)]
    seen = [phase for phase in Phase if any(phase in phases for phases in spent)]
    return {phase.value: fmean(phases.get(phase, 0.0) for phases in spent) for phase in seen}


def where_time_went(ours: Sequence[Timing], expected: PhaseSeconds, against: str = "") -> Whereabouts:
    """`expected` may be empty."""
    rank = _slow_rank(ours)
    if not (spent := usual_phases(ours, rank)):
        return Whereabouts()
    lines = [f"{'A' if rank is None else 'Its'} step, in ms: {_listed(spent, expected)}."]
    if expected:
        grown = max(spent, key=lambda phase: spent[phase] - expected.get(phase, 0.0))
        lines.append(f"Against {against} (in brackets), the most time went into: {grown}.")
    if rank is None:
        return Whereabouts(lines + ["No rank stands out."] * (len(ours[0].phases) > 1))
    lead = fmean(_lead(timing, rank) for timing in ours)
    return Whereabouts([f"Rank {rank} is slow: the others wait {lead * 1000:,.1f} ms a step for it.", *lines], [rank])


def _slow_rank(repeats: Sequence[Timing]) -> int | None:
    """The one that waits least for the others, in every repeat."""
    if any(len(timing.phases) < 2 or timing.phases.keys() != repeats[0].phases.keys() for timing in repeats):
        return None
    rank = max(repeats[0].phases, key=lambda rank: sum(_work(timing.phases[rank]) for timing in repeats))
    return rank if all(_lead(timing, rank) > _STANDS_OUT * timing.seconds.mean() for timing in repeats) else None


def _lead(timing: Timing, rank: int) -> float:
    others = [_work(phases) for other, phases in timing.phases.items() if other != rank]
    return _work(timing.phases[rank]) - median(others)


def _work(phases: PhaseSeconds) -> float:
    return sum(seconds for phase, seconds in phases.items() if phase not in _WITH_WAITING)


def _listed(spent: PhaseSeconds, expected: PhaseSeconds) -> str:
    places = 0 if (total := sum(spent.values())) > 1 else 1 if total > 0.01 else 2
    return ", ".join(
        f"{phase} {seconds * 1000:,.{places}f}"
        + f" ({(seconds - expected.get(phase, 0.0)) * 1000:+,.{places}f})" * bool(expected)
        for phase, seconds in spent.items()
    )
