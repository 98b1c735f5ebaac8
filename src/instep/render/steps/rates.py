"""Words for evidence about the learning rates."""

import math

from instep.render.steps.phrases import Words
from instep.stepcheck.evidence import Evidence
from instep.stepcheck.rules.schedule import (
    DecidesLocally,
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
            return Words(
                f"The learning rate is {gap.candidate:.6g}, and the reference's {gap.reference:.6g}{before}.",
                "The missing samples explain that if the schedule is sized by the epoch. Mend those first."
                if isinstance(found, ScheduleOfShortEpochs)
                else "The scheduler must advance once per optimizer step, over the same total, whatever the number of "
                "ranks.",
            )
        case RateScaled():
            return Words(
                f"The learning rate is {found.observed:.4g} times the reference's throughout, as under a scaling rule.",
                "Updates were compared after dividing by that factor.",
            )
    return None


def _listed(rates: list[float]) -> str:
    return ", ".join(f"{rate:.6g}" for rate in dict.fromkeys(rates))
