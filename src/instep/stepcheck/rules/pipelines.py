"""Samples that tf.data delivers again."""

from collections.abc import Iterator
from dataclasses import dataclass

from instep.stepcheck.evidence import Evidence, Rule
from instep.stepcheck.measure.table import Table
from instep.stepcheck.rules.randomness import LEAST_SHUFFLED

_LEAST_REPEATS = 8


@dataclass(kw_only=True)
class PipelinesOverlap(Evidence):
    """The workers read samples again, in place of others."""

    cause = "shards-overlap"
    stage = "data"

    samples: int
    repeats: int


@dataclass(kw_only=True)
class ArraysInOneOrder(Evidence):
    """fit shuffles every epoch alike. It does so without a strategy too."""

    cause = "same-order-every-epoch"
    stage = "data"
    weight = "note"


def find(table: Table) -> Iterator[Evidence]:
    side = table.candidate
    if not table.pipeline:
        return
    # Under MirroredStrategy one pipeline deals each batch out, so a repeat is the input's own.
    if side.world > 1 and side.traces[0].header.backend != "MirroredStrategy":
        for one in table.pipeline.repeats:
            # Data may hold twins, and an epoch may run past its end: only repeats that the reference lacks count.
            if one.candidate > 2 * one.reference + _LEAST_REPEATS:
                yield PipelinesOverlap(
                    step=one.first_step, ranks=side.ranks, samples=one.samples, repeats=one.candidate
                )
    for order in table.pipeline.repeated_orders:
        if order.samples >= LEAST_SHUFFLED:
            yield ArraysInOneOrder(step=order.first_step, ranks=side.ranks)


RULE = Rule(find, (PipelinesOverlap, ArraysInOneOrder))
