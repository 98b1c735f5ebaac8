"""Every rule, and the causes that follow from them. docs/causes.md explains each."""

import difflib
from collections.abc import Iterable

from instep.errors import InputError
from instep.stepcheck.evidence import Rule
from instep.stepcheck.rules import (
    buffers,
    clipping,
    dropout,
    engines,
    metrics,
    missing_samples,
    not_finite,
    nothing_compared,
    other_samples,
    pipelines,
    randomness,
    replay,
    scale,
    schedule,
    sharding,
    start,
    teams,
    unexplained,
    unsynced,
    updates,
    weighting,
)

# Where several rules account for one gap, the first wins: see `precedence`.
RULES: list[Rule] = [
    not_finite.RULE,
    start.RULE,
    teams.RULE,
    engines.RULE,
    unsynced.RULE,
    dropout.RULE,
    other_samples.RULE,
    clipping.RULE,
    scale.RULE,
    weighting.RULE,
    unexplained.RULE,
    replay.RULE,
    schedule.RULE,
    updates.RULE,
    buffers.RULE,
    sharding.RULE,
    randomness.RULE,
    missing_samples.RULE,
    pipelines.RULE,
    metrics.RULE,
    nothing_compared.RULE,
]
_OF_BROKEN_TRAININGS = ("ranks-diverge", "keras-crash")  # launch/ names these, for every check


def causes() -> list[str]:
    return sorted({*(kind.cause for rule in RULES for kind in rule.evidence), *_OF_BROKEN_TRAININGS})


def check_allowed(names: Iterable[str]) -> None:
    known = causes()
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            advice = f"Did you mean {close[0]}?" if close else f"The causes are: {', '.join(known)}."
            raise InputError(f"There is no cause named {name!r} to allow. {advice}")
