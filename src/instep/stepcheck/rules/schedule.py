"""Learning rates that differ between the ranks, or from the reference's."""

from collections.abc import Iterator
from dataclasses import dataclass

from instep.stepcheck.evidence import Evidence, Rule
from instep.stepcheck.measure.rates import InputsApart, RateFactor, RateGap, RatesApart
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
class RateScaled(Evidence):
    """The rate is `observed` times the reference's throughout."""

    cause = "lr-scaled"
    stage = "lr"
    weight = "note"


def find(table: Table) -> Iterator[Evidence]:
    ranks = table.candidate.ranks
    match found := table.rates:
        case RatesApart():
            yield ScheduleApart(step=found.step, ranks=found.ranks, rates=found)
        case InputsApart():
            yield DecidesLocally(step=found.step, ranks=found.ranks, inputs=found)
        case RateGap():
            expected = found.factor * found.reference
            yield ScheduleDiffers(step=found.step, ranks=ranks, observed=found.candidate, limit=expected, gap=found)
        case RateFactor():
            yield RateScaled(step=found.step, ranks=ranks, observed=found.value)


RULE = Rule(find, (ScheduleApart, DecidesLocally, ScheduleDiffers, RateScaled))
