"""What the optimizer made of a gradient that matched."""

from dataclasses import dataclass

import numpy as np

from instep.stepcheck.measure import rounding
from instep.stepcheck.measure.gaps import Gap, PerTensor, first_gap
from instep.stepcheck.measure.gradients import Gradients, StepGradients
from instep.stepcheck.sides import Array, Side, norm


@dataclass(frozen=True)
class UpdateGap:
    gap: Gap
    recurs: bool  # in the earlier pair of trainings, if that could look
    is_zero: bool  # the first tensor's update, on the first rank with a gap


@dataclass(frozen=True)
class Unheld:
    """Tensors that get a gradient and should be trained, but that no optimizer holds."""

    tensors: list[str]
    ranks: list[int]


def unheld(candidate: Side, reference: Side, record: int) -> Unheld | None:
    steps, trained = candidate.records[record], reference.records[record][0].update
    for step in steps:
        if names := step.unheld if step.stale else [name for name in step.unheld if name in trained]:
            return Unheld(names, [place for place, other in enumerate(steps) if names[0] in other.unheld])
    return None


def between_ranks(step: StepGradients) -> Gap | None:
    """This needs no reference: replicas that step with one gradient make one update."""
    ours = step.candidate.sketches(step.record, "update", step.names)
    return first_gap(step.names, ours, ours[0], rounding.OF_THE_UPDATE * norm(ours).max(axis=0))


def compare_updates(step: StepGradients, sizes: dict[str, float]) -> tuple[PerTensor, Gap | None, bool]:
    """Against the reference's at the candidate's learning rate. The flag is `UpdateGap.is_zero`."""
    names, record = step.names, step.record
    rates = [max(side.records[record][0].lr, default=0.0) for side in (step.candidate, step.reference)]
    factor = rates[0] / rates[1] if rates[1] else 1.0
    expected = step.reference.sketches(record, "update", names).mean(axis=0) * factor
    weights = np.array([sizes[name] * max(1, factor) if name in sizes else 1.0 for name in names])
    limits = step.noise.widen("update", names, _limits(step.final, expected, weights))
    ours = step.candidate.sketches(record, "update", names)
    gap = first_gap(names, ours, expected, limits)
    is_zero = gap is not None and not ours[gap.ranks[0], names.index(gap.tensor)].any()
    return PerTensor.of(names, ours, expected, limits), gap, is_zero


def _limits(gradients: Gradients, expected: Array, weights: Array) -> Array:
    slopes = norm(gradients.reference)
    # An update can't be more exact than its gradient, of which Adam keeps only the direction.
    inherited = 30 * np.maximum(gradients.gaps, gradients.limits - rounding.OF_ITSELF * slopes) / (slopes + 1e-30)
    return np.asarray((rounding.OF_THE_UPDATE + inherited) * norm(expected) + rounding.ULPS * weights * slopes + 1e-30)
