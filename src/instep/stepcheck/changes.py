"""Against a stored trace of the same ranks, a gap is a change since then, and says nothing of how the ranks work."""

from dataclasses import dataclass, replace

from instep.stepcheck.comparison import Comparison
from instep.stepcheck.evidence import Evidence, Reading
from instep.stepcheck.rules.buffers import BuffersDiffer, NotSynchronized
from instep.stepcheck.rules.clipping import ClippedOtherwise
from instep.stepcheck.rules.dropout import DropoutDiffers
from instep.stepcheck.rules.metrics import FigureDiffers, NotReduced, RunningFigure
from instep.stepcheck.rules.missing_samples import EndsEarly, SamplesMissing
from instep.stepcheck.rules.other_samples import OtherSamples
from instep.stepcheck.rules.schedule import RateDiffers, RateScaled, ScheduleDiffers
from instep.stepcheck.rules.start import ModelsDiffer, StartDiffers
from instep.stepcheck.rules.updates import MovedOtherwise, Unchanged, UpdateDiffers

Change = (
    (ModelsDiffer | StartDiffers)
    | (OtherSamples | SamplesMissing | EndsEarly)
    | (DropoutDiffers | Reading)
    | (ScheduleDiffers | RateDiffers | RateScaled)
    | (Unchanged | UpdateDiffers | MovedOtherwise)
    | (BuffersDiffer | NotSynchronized)
    | FigureDiffers
)


@dataclass(kw_only=True)
class ClippingChanged(ClippedOtherwise):
    """The reduced gradient is clipped to another norm than it was."""

    cause = "gradient-differs"


@dataclass(kw_only=True)
class FigureChanged(NotReduced):
    """An evaluation's figure has another value, whether or not it is reduced."""

    cause = "metric-differs"


@dataclass(kw_only=True)
class RunningFigureChanged(RunningFigure):
    """So has a running loss of the training."""

    cause = "metric-differs"


def is_change(found: Evidence) -> bool:
    """All else is what tonight's ranks show by themselves."""
    return isinstance(found, Change)


def as_changes(comparison: Comparison) -> Comparison:
    """Renames the causes that would blame the ranks for a change. `allow` then goes by the name that is shown."""
    return replace(comparison, evidence=[_renamed(one) for one in comparison.evidence])


def _renamed(found: Evidence) -> Evidence:
    match found:
        case ClippedOtherwise(before_the_reduction=False):
            return ClippingChanged(**vars(found))
        case NotReduced():
            return FigureChanged(**vars(found))
        case RunningFigure():
            return RunningFigureChanged(**vars(found))
    return found
