"""The causes that the step check names. docs/causes.md explains each."""

import difflib
from collections.abc import Iterable

from instep.errors import InputError
from instep.records.results import Stage

CAUSES: dict[str, Stage] = {
    "ranks-start-apart": "init",
    "start-differs": "init",
    "not-sharded": "data",
    "shards-overlap": "data",
    "samples-missing": "data",
    "same-order-every-epoch": "data",
    "padded-samples": "data",
    "same-randomness": "data",
    "data-differs": "data",
    "loss-differs": "loss",
    "gradients-not-synced": "gradient",
    "gradient-scale": "gradient",
    "unequal-weighting": "gradient",
    "clipped-per-rank": "gradient",
    "gradient-differs": "gradient",
    "schedule-differs": "lr",
    "lr-scaled": "lr",
    "not-updated": "update",
    "update-differs": "update",
    "batchnorm-per-rank": "buffer",
    "buffer-differs": "buffer",
    "metric-not-reduced": "metric",
    "metric-differs": "metric",
    "ranks-diverge": "control",
    "keras-crash": "control",
    "not-finite": "gradient",
    "nothing-learned": "control",
}


def check_allowed(names: Iterable[str]) -> None:
    for name in names:
        if name not in CAUSES:
            close = difflib.get_close_matches(name, CAUSES, n=1)
            advice = f"Did you mean {close[0]}?" if close else f"The causes are: {', '.join(CAUSES)}."
            raise InputError(f"There is no cause named {name!r} to allow. {advice}")
