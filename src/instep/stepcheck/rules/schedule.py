"""Learning rates that differ between the ranks, or from the reference's."""

from collections.abc import Iterator
from dataclasses import dataclass

from instep.stepcheck.evidence import Evidence, Rule
from instep.stepcheck.measure.rates import InputsApart, RateGap, RatesApart
from instep.stepcheck.measure.table import Table


@dataclass(kw_only=True)
class ScheduleApart(Evidence):
    """The ranks have different rates."""

    cause = "schedule-differs"
    stage = "lr"

    rates: RatesApart


@dataclass(kw_only=True)
class DecidesLocally(Evidence):
    """A scheduler decides on a value that was not reduced."""

    cause = "schedule-differs"
    stage = "lr"

    inputs: InputsApart


@dataclass(kw_only=True)
class ScheduleDiffers(Evidence):
    """The schedule has another shape than the reference's."""

    cause = "schedule-differs"
    stage = "lr"

    gap: RateGap


@dataclass(kw_only=True)
class ScheduleOfShortEpochs(ScheduleDiffers):
    """Samples are missing too, which shortens a schedule that is sized by the epoch. `precedence` makes this."""

    weight = "note"


@dataclass(kw_only=True)
class RateDiffers(Evidence):
    """The rate is `observed` times the reference's throughout, and no scaling rule explains that."""

    cause = "schedule-differs"
    stage = "lr"


@dataclass(kw_only=True)
class RateScaled(Evidence):
    """The rate is `observed` times the reference's throughout, as under a scaling rule."""

    cause = "lr-scaled"
    stage = "lr"
    weight = "note"


def find(table: Table) -> Iterator[Evidence]:
    ranks, rates = table.candidate.ranks, table.rates
    if isinstance(apart := rates.apart, RatesApart):
        yield ScheduleApart(step=apart.step, ranks=apart.ranks, rates=apart)
    elif isinstance(apart, InputsApart):
        yield DecidesLocally(step=apart.step, ranks=apart.ranks, inputs=apart)
    elif (gap := rates.gap) and not rates.by_samples:
        expected = gap.factor * gap.reference
        yield ScheduleDiffers(step=gap.step, ranks=ranks, observed=gap.candidate, limit=expected, gap=gap)
    elif factor := rates.factor:
        yield (RateScaled if factor.by_a_rule else RateDiffers)(step=factor.step, ranks=ranks, observed=factor.value)


RULE = Rule(find, (ScheduleApart, DecidesLocally, ScheduleDiffers, RateDiffers, RateScaled))
