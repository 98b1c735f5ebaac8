"""Ranks that step with different gradients."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from instep.stepcheck.evidence import Evidence, InTensors, Rule, at
from instep.stepcheck.measure.table import Table
from instep.stepcheck.sides import Side

Reason = Literal["no-process-group", "wrapper-bypassed", "reentrant", "outside-the-reduction", "no-sync", "no-wrapper"]


@dataclass(kw_only=True)
class NotSynced(InTensors):
    """Nothing reduced them."""

    cause = "gradients-not-synced"
    stage = "gradient"
    certain = True

    each_its_own: bool  # their mean is the reference's gradient
    reason: Reason


@dataclass(kw_only=True)
class ClippedApart(InTensors):
    """Each rank clips the same gradient by another factor."""

    cause = "clipped-per-rank"
    stage = "gradient"


@dataclass(kw_only=True)
class ScaledApart(InTensors):
    """The ranks hold multiples of one gradient, and no clipping made them."""

    cause = "gradient-scale"
    stage = "gradient"
    certain = True

    factors: list[float]  # of rank 0's


def find(table: Table) -> Iterator[Evidence]:
    for row in table.rows:
        if not (apart := row.gradients_apart):
            continue
        if apart.only_once_clipped:
            yield ClippedApart(**at(row, apart.from_reference))
        elif apart.multiples:
            yield ScaledApart(**at(row, apart.gap), factors=apart.multiples)
        else:
            reason = _reason(table.candidate, only_some=len(apart.gap.each) < apart.gap.total)
            yield NotSynced(**at(row, apart.gap), each_its_own=apart.mean_matches, reason=reason)


def _reason(side: Side, *, only_some: bool) -> Reason:
    if not side.traces[0].header.backend:
        return "no-process-group"
    if side.facts.ddp and not side.facts.ddp_called:
        return "wrapper-bypassed"
    if only_some and side.facts.ddp and side.facts.nested_backward:
        return "reentrant"
    if only_some:
        return "outside-the-reduction"
    return "no-sync" if side.facts.ddp else "no-wrapper"


RULE = Rule(find, (NotSynced, ClippedApart, ScaledApart))
