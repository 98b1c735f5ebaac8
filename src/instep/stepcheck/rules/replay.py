"""What a replay shows: a rank that computes otherwise than one process does, or a reduction that is no mean."""

from collections.abc import Iterator
from dataclasses import dataclass

from instep.stepcheck.evidence import Evidence, InTensors, Rule
from instep.stepcheck.measure.gaps import Gap
from instep.stepcheck.measure.replay import ReplayedStep, UnequalMeans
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


@dataclass(kw_only=True)
class MeanOfMeans(OfAReplay):
    """What the joined batch would have shown, had it been the ranks'."""

    cause = "unequal-weighting"
    means: UnequalMeans


def find(table: Table) -> Iterator[Evidence]:
    if not table.replay:
        return
    steps, world = table.replay.steps, table.candidate.world
    # Clipping by hand may engage on one side alone, but then only now and then, or on the other side too.
    is_plain = all(one.factor is not None for one in steps)
    no_means = [one for one in steps if one.reduction_gap]
    scaled = [one for one in steps if not (one.own_gap or one.reduction_gap) and _is_scaled(one, table)]
    for one in steps:
        if one.reduction_gap and is_plain and 2 * len(no_means) >= len(steps):
            yield _evidence(NoMean, one, one.reduction_gap, table.candidate.ranks)
        elif one.own_gap and one.binds:
            yield _evidence(ComputedOtherwise, one, one.own_gap, one.ranks)
        elif one.factor and one in scaled and (one.is_a_count or (is_plain and world * len(scaled) >= len(steps))):
            ranks = one.ranks if any(step.agrees for step in steps) else table.candidate.ranks
            yield ScaledOnTheWay(
                step=one.step,
                ranks=ranks,
                observed=one.factor,
                count=one.tensors,
                total=one.tensors,
                factor=one.factor,
                is_a_count=one.is_a_count,
            )
    if (means := table.replay.unequal_means) and any(row.other_samples or row.gradient_gap for row in table.rows):
        tensors = len(table.candidate.records[0][0].gradient)
        yield MeanOfMeans(step=means.step, ranks=table.candidate.ranks, count=tensors, total=tensors, means=means)


def _is_scaled(one: ReplayedStep, table: Table) -> bool:
    assert table.replay
    if one.factor is None or is_about(one.factor, 1, coarse=table.replay.coarse):
        return False
    if one.is_a_count:
        # A summed loss needs the rank count, and what the joined batch has found right is no fault.
        is_joined = not table.reference.facts.enlarged and all(row.gradients for row in table.rows)
        is_right = is_joined and not any(row.gradient_gap for row in table.rows)
        return one.binds_a_count and not is_right and (one.is_of_a_mean or one.factor < 1)
    return one.binds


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


RULE = Rule(find, (ComputedOtherwise, NoMean, ScaledOnTheWay, MeanOfMeans))
