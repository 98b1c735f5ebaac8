"""Clipping that goes by one rank's gradient, or by one shard's."""

from collections.abc import Iterator
from dataclasses import dataclass

from instep.stepcheck.evidence import Evidence, Reading, Rule, at
from instep.stepcheck.measure.table import Table


@dataclass(kw_only=True)
class ClippedOtherwise(Reading):
    """The gradients match until they are clipped."""

    cause = "clipped-per-rank"
    stage = "gradient"
    certain = True

    before_the_reduction: bool


@dataclass(kw_only=True)
class ClippedByHand(Reading):
    """Each rank's gradient is shortened by a factor of its own."""

    cause = "clipped-per-rank"
    stage = "gradient"


def find(table: Table) -> Iterator[Evidence]:
    for row in table.rows:
        if not (found := row.gradient_gap):
            continue
        if found.only_after_clipping:
            yield ClippedOtherwise(**at(row, found.gap), before_the_reduction=found.apart_before_clipping)
        elif found.parts_shortened:
            yield ClippedByHand(**at(row, found.gap))


RULE = Rule(find, (ClippedOtherwise, ClippedByHand))
