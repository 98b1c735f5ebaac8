"""Words for evidence about the learning rates."""

import math

from instep.render.steps.phrases import Words
from instep.stepcheck.evidence import Evidence
from instep.stepcheck.rules.schedule import (
    DecidesLocally,
    RateDiffers,
    RateScaled,
    ScheduleApart,
    ScheduleDiffers,
    ScheduleOfShortEpochs,
)


def words(found: Evidence) -> Words | None:
    match found:
        case ScheduleApart(rates=apart):
            return Words(
                f"The learning rate is {_listed(apart.rates)} on rank {found.ranks[0]}, and "
                f"{_listed(apart.on_rank_0)} on rank 0.",
                "Step the scheduler on every rank, and reduce a value across the ranks before it decides on it.",
            )
        case DecidesLocally(inputs=told):
            return Words(
                f"{told.scheduler} decides on {told.on_rank_0:.6g} on rank 0 and on {told.value:.6g} on "
                f"rank {found.ranks[0]}, so their learning rates will part.",
                "Reduce the value across the ranks before the scheduler gets it.",
            )
        case ScheduleDiffers(gap=gap):
            before = "" if math.isclose(gap.factor, 1) else f"; until now it was {gap.factor:.4g} times as large"
            hint = "The schedule must have the same length and shape, whatever the number of ranks."
            if isinstance(found, ScheduleOfShortEpochs):
                hint = "The missing samples explain that if the schedule is sized by the epoch. Mend those first."
            elif gap.advances and gap.is_stepped_otherwise:
                hint = f"Its scheduler has advanced {gap.advances[0]} times, and the reference's {gap.advances[1]}."
            return Words(
                f"The learning rate is {gap.candidate:.6g}, and the reference's {gap.reference:.6g}{before}.", hint
            )
        case RateDiffers():
            return Words(
                f"The learning rate is {found.observed:.4g} times the reference's throughout.",
                "No scaling rule explains that: it is not the ratio of the ranks or of the batches, nor its root.",
            )
        case RateScaled():
            return Words(
                f"The learning rate is {found.observed:.4g} times the reference's throughout, as under a scaling rule.",
                "Updates were compared after dividing by that factor.",
            )
    return None


def _listed(rates: list[float]) -> str:
    return ", ".join(f"{rate:.6g}" for rate in dict.fromkeys(rates))
