"""What a replay shows: a rank that computes otherwise than one process does, or a reduction that is no mean."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean

from instep.stepcheck.evidence import Evidence, InTensors, Rule
from instep.stepcheck.measure.gaps import Gap
from instep.stepcheck.measure.replay import ReplayedStep
from instep.stepcheck.measure.rounding import is_about
from instep.stepcheck.measure.table import Table


@dataclass(kw_only=True)
class OfAReplay(InTensors):
    """What this rule's evidence has in common."""

    stage = "gradient"
    certain = True


@dataclass(kw_only=True)
class ComputedOtherwise(OfAReplay):
    """From the same weights, data and random state, a rank gets another gradient than one process."""

    cause = "gradient-differs"


@dataclass(kw_only=True)
class NoMean(OfAReplay):
    """The ranks step with something other than the mean of their own gradients."""

    cause = "gradient-differs"


@dataclass(kw_only=True)
class ScaledOnTheWay(OfAReplay):
    """Between its loss and the optimizer, a rank's gradient takes on a factor that one process's doesn't."""

    cause = "gradient-scale"

    factor: float
    is_a_count: bool


def find(table: Table) -> Iterator[Evidence]:
    if not table.replay:
        return
    steps, world = table.replay.steps, table.candidate.world
    if mean := _wrong_on_average(steps, table.candidate.ranks):
        is_a_count = any(math.isclose(mean, count, rel_tol=0.1) for count in (world, 1 / world))
        yield _scaled(steps[0], table.candidate.ranks, mean, is_a_count=is_a_count)
    # Clipping by hand may engage on one side alone, but then only now and then, or on the other side too.
    is_plain = all(one.factor is not None for one in steps)
    no_means = [one for one in steps if one.reduction_gap]
    scaled = [one for one in steps if not (one.own_gap or one.reduction_gap) and _is_scaled(one, table.replay.coarse)]
    for one in steps:
        if one.reduction_gap and is_plain and 2 * len(no_means) >= len(steps):
            yield _evidence(NoMean, one, one.reduction_gap, table.candidate.ranks)
        elif one.own_gap and one.binds:
            yield _evidence(ComputedOtherwise, one, one.own_gap, one.ranks)
        elif one.factor and one in scaled and (one.is_a_count or (is_plain and world * len(scaled) >= len(steps))):
            ranks = one.ranks if any(step.agrees for step in steps) else table.candidate.ranks
            yield _scaled(one, ranks, one.factor, is_a_count=one.is_a_count)


def _wrong_on_average(steps: list[ReplayedStep], ranks: list[int]) -> float | None:
    """A count over all ranks may weight one of them up and another down, but not all the same way."""
    factors = [one.factor for one in steps if one.binds_on_average and not one.own_gap and one.factor]
    if len(factors) < len(steps) or {rank for one in steps for rank in one.ranks} != set(ranks):
        return None
    return fmean(factors) if min(factors) > steps[0].leeway or max(factors) < 1 / steps[0].leeway else None


def _scaled(one: ReplayedStep, ranks: list[int], factor: float, *, is_a_count: bool) -> ScaledOnTheWay:
    return ScaledOnTheWay(
        step=one.step,
        ranks=ranks,
        observed=factor,
        count=one.tensors,
        total=one.tensors,
        factor=factor,
        is_a_count=is_a_count,
    )


def _is_scaled(one: ReplayedStep, coarse: bool) -> bool:
    if one.factor is None or is_about(one.factor, 1, coarse=coarse):
        return False
    return one.binds or (one.binds_a_count and one.is_a_count)


def _evidence(kind: type[OfAReplay], one: ReplayedStep, gap: Gap, ranks: list[int]) -> OfAReplay:
    return kind(
        step=one.step,
        ranks=ranks,
        tensor=gap.tensor,
        observed=gap.observed,
        limit=gap.limit,
        count=len(gap.each),
        total=gap.total,
    )


RULE = Rule(find, (ComputedOtherwise, NoMean, ScaledOnTheWay))
