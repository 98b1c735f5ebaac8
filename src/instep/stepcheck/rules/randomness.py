"""Randomness that repeats: from epoch to epoch, or from rank to rank."""

from collections.abc import Iterator
from dataclasses import dataclass

from instep.stepcheck.evidence import Evidence, Rule
from instep.stepcheck.measure.table import Table

LEAST_SHUFFLED = 10  # fewer samples could come in the same order by chance


@dataclass(kw_only=True)
class SameOrder(Evidence):
    """Shuffling was asked for, and the order repeats."""

    cause = "same-order-every-epoch"
    stage = "data"


@dataclass(kw_only=True)
class SameRandomness(Evidence):
    """All ranks draw the same random numbers."""

    cause = "same-randomness"
    stage = "data"
    weight = "note"


def find(table: Table) -> Iterator[Evidence]:
    side, samples = table.candidate.readers, table.samples
    for order in samples.repeated_orders:
        if order.samples >= LEAST_SHUFFLED:
            yield SameOrder(step=order.first_step, ranks=side.ranks)
    if side.world > 1 and samples.same_noise_at is not None:
        yield SameRandomness(step=samples.same_noise_at, ranks=side.ranks)


RULE = Rule(find, (SameOrder, SameRandomness))
