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


@dataclass(kw_only=True)
class ClippedByAnotherNorm(Reading):
    """The reference clips by hand. Each of the ranks' gradients has the right direction, and another length."""

    cause = "clipped-per-rank"
    stage = "gradient"


def find(table: Table) -> Iterator[Evidence]:
    by_hand = _steps_clipped_by_hand(table)
    for row in table.rows:
        if not (found := row.gradient_gap):
            continue
        if found.only_after_clipping:
            yield ClippedOtherwise(**at(row, found.gap), before_the_reduction=found.apart_before_clipping)
        elif found.parts_shortened:
            yield ClippedByHand(**at(row, found.gap))
        elif row.record in by_hand and found.only_in_length and row.losses and row.losses.agree:
            yield ClippedByAnotherNorm(**at(row, found.gap))


def _steps_clipped_by_hand(table: Table) -> set[int]:
    """The reference shortens its gradient, by another factor from step to step."""
    kept = {row.record: row.gradient_gap.kept for row in table.rows if row.gradient_gap and row.gradient_gap.kept}
    is_varying = len(kept) > 1 and max(kept.values()) > 1.001 * min(kept.values())
    return set(kept) if is_varying and not table.reference.facts.clips else set()


RULE = Rule(find, (ClippedOtherwise, ClippedByHand, ClippedByAnotherNorm))
