"""Which evidence gives way to which, so that a report has one finding for each root cause."""

import math
from collections.abc import Collection, Iterable

from instep.stepcheck.evidence import UNEXPLAINED, Evidence, Reading
from instep.stepcheck.rules.metrics import RunningFigure
from instep.stepcheck.rules.missing_samples import SamplesMissing
from instep.stepcheck.rules.nothing_compared import NothingCompared
from instep.stepcheck.rules.replay import OfAReplay
from instep.stepcheck.rules.scale import Scaled
from instep.stepcheck.rules.schedule import ScheduleDiffers, ScheduleOfShortEpochs
from instep.stepcheck.rules.start import IdleApart, StartApart
from instep.stepcheck.rules.unexplained import LossDiffers, Unexplained
from instep.stepcheck.rules.unsynced import ClippedApart, NotSynced, ScaledApart
from instep.stepcheck.rules.updates import ChangedApart
from instep.stepcheck.sides import Side

_MOVE_KERAS_LOGS = ("samples-missing", "shards-overlap", "not-sharded", "unequal-weighting", "loss-differs")


def first_of_each_cause(found: Iterable[Evidence]) -> list[Evidence]:
    """`found` is in the rules' order. A gap gets one reading, and a fault takes the place of an earlier note."""
    kept: dict[tuple[str, bool, bool], Evidence] = {}
    read: set[int | None] = set()
    for one in sorted(found, key=lambda one: math.inf if one.record is None else one.record):
        if isinstance(one, Reading) and not (isinstance(one, Scaled) and not one.synced):
            taken = one.record in read or any(_is_the_same_fault(earlier, one) for earlier in kept.values())
            read.add(one.record)
            if taken:
                continue
        key = one.cause, one.weight == "undecided", isinstance(one, OfAReplay)
        if key in kept and (kept[key].weight, one.weight) == ("note", "fault"):
            del kept[key]
        kept.setdefault(key, one)
    return list(kept.values())


def _is_the_same_fault(earlier: Evidence, reading: Reading) -> bool:
    """One fault in the loss or the gradient takes other shapes at other steps. A missing reduction has no shape."""
    if earlier.weight != "fault" or earlier.stage not in ("loss", "gradient"):
        return False
    return not isinstance(earlier, NotSynced) or isinstance(reading, Unexplained)


def with_earlier_faults(now: list[Evidence], earlier: list[Evidence]) -> list[Evidence]:
    """Other pins may keep a fault from showing again. Only what rounding could have caused is dropped for that."""
    stages = {"gradient" if one.stage == "loss" else one.stage for one in now if one.weight == "fault"}
    named = {one.cause for one in now if one.weight == "fault"}
    kept = [
        one
        for one in earlier
        if one.weight == "fault"
        and one.stage not in {*stages, "data", "metric"}  # the last two don't depend on the pins
        and one.cause not in {*named, *UNEXPLAINED}
        and not isinstance(one, ScheduleDiffers)  # a schedule may follow an evaluation, which the second pair merges
    ]
    causes = {one.cause for one in kept}
    return [*(one for one in now if one.weight != "note" or one.cause not in causes), *kept]


def without_symptoms(found: list[Evidence], candidate: Side, allow: Collection[str]) -> list[Evidence]:
    roots = [one for one in found if not any(_explains(other, one, candidate) for other in found if other is not one)]
    # A schedule that is sized by the epoch runs faster where samples are missing, which is no second fault.
    if any(isinstance(one, SamplesMissing) and one.cause not in allow for one in roots):
        return [ScheduleOfShortEpochs(**vars(one)) if isinstance(one, ScheduleDiffers) else one for one in roots]
    return roots


def _explains(cause: Evidence, symptom: Evidence, candidate: Side) -> bool:
    if "undecided" in (cause.weight, symptom.weight):
        return cause.weight == "undecided" and isinstance(symptom, NothingCompared)
    match cause, symptom:
        case StartApart(), NotSynced() | ClippedApart() | ScaledApart():  # DDP would have reduced them all the same
            return not candidate.facts.ddp and (cause.record or 0) <= (symptom.record or 0)
        case LossDiffers(), NotSynced():  # each part's gradient follows its own wrong result
            return candidate.is_split
        case ChangedApart(), IdleApart():  # it was first seen when they had parted
            return True
        case NotSynced(), Scaled(equals="rank" | "group", factor=factor):  # each rank holds its share of the sum
            return (candidate.on_tensorflow or candidate.is_split) and factor < 1
        case NotSynced(), Scaled(equals=None, synced=False):  # their own gradients have gone into the norm
            return candidate.facts.clips
        case _, RunningFigure() if candidate.on_tensorflow and cause.cause in _MOVE_KERAS_LOGS:
            return True
    return symptom.cause in cause.explains
