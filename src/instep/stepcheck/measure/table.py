"""All that was measured on one pair of trainings. The rules read this."""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from instep.records.trace import Step
from instep.stepcheck.measure import rounding
from instep.stepcheck.measure.endings import EarlyEnd
from instep.stepcheck.measure.finite import NonFinite
from instep.stepcheck.measure.fits import Factor, GradientGap, RanksApart
from instep.stepcheck.measure.gaps import Gap, PerTensor
from instep.stepcheck.measure.gradients import Losses
from instep.stepcheck.measure.logged import Figures
from instep.stepcheck.measure.pipelines import Pipeline
from instep.stepcheck.measure.rates import Rates
from instep.stepcheck.measure.replay import Replay
from instep.stepcheck.measure.samples import Samples
from instep.stepcheck.measure.unoptimized import Parted
from instep.stepcheck.measure.updates import Unheld, UpdateGap
from instep.stepcheck.measure.weights import BufferGap, Shapes
from instep.stepcheck.sides import Side, norm


@dataclass
class Row:
    """One call of an optimizer. A gap is None where it is within its limit, or could not be measured."""

    record: int  # the row's place in the table
    step: int
    ours: list[Step]  # as each of the candidate's ranks recorded it
    theirs: list[Step]
    # These hold whatever the reference's weights are.
    unheld: Unheld | None = None
    gradients_apart: RanksApart | None = None
    updates_apart: Gap | None = None  # from the same gradient
    # The weights that the step starts from. Only the first of the last four is measured.
    idle_apart: Gap | None = None  # between the ranks, in weights that are never trained and don't affect the step
    start_apart: Gap | None = None  # between the ranks
    shapes: Shapes | None = None
    start_gap: Gap | None = None
    moved: Gap | None = None  # in what the script did to them since the last step
    # The rest needs a gradient, and the same weights on both sides.
    comparable: bool = False
    other_samples: bool = False  # the gradients differ, but so do the samples: nothing more is measured on them
    other_draw: str | None = None  # the gradients differ, but the sides didn't share this draw
    losses: Losses | None = None
    gradients: PerTensor | None = None
    is_zero: bool = True  # every gradient, on both sides
    factor: Factor | None = None
    gradient_gap: GradientGap | None = None
    updates: PerTensor | None = None
    update_gap: UpdateGap | None = None
    buffer_gap: BufferGap | None = None


@dataclass
class Table:
    candidate: Side
    reference: Side
    samples: Samples
    pipeline: Pipeline | None  # under TensorFlow
    rates: Rates
    early_end: EarlyEnd | None
    unoptimized: Parted | None
    rows: list[Row] = field(default_factory=list)  # until either side ends or is not finite
    non_finite: NonFinite | None = None
    reference_non_finite: NonFinite | None = None
    same_weights: bool = True  # to the end. Once they part, nothing is measured against the reference
    updates_until: int | None = None  # the step from which the optimizers' states differ
    figures: Figures = field(default_factory=Figures)
    # From further experiments, if they were made and ran.
    replay: Replay | None = None
    depends_on_the_deal: bool | None = None  # the loss, when the same ranks get the same samples dealt another way

    @cached_property
    def ratios(self) -> dict[str, dict[int, float]]:
        """By tensor and step, the gradient's gap over its limit."""
        found: dict[str, dict[int, float]] = {}
        for row in self.rows:
            for name, ratio in row.gradients.ratios().items() if row.gradients else ():
                found.setdefault(name, {})[row.step] = ratio
        return found

    @cached_property
    def sensitivities(self) -> list[float]:
        """For each tensor with a gradient to speak of, the least relative error that was ever in view. Sorted."""
        found: dict[str, float] = {}
        for one in (row.gradients for row in self.rows if row.gradients):
            for name, limit, size in zip(one.names, one.limits, one.norms, strict=True):
                if size > limit:
                    found[name] = min(found.get(name, math.inf), float(limit / size))
        return sorted(found.values())

    @property
    def typical_sensitivity(self) -> float:
        return self.sensitivities[len(self.sensitivities) // 2] if self.sensitivities else math.inf

    @property
    def largest_gap(self) -> float:
        """Of a step's whole gradient."""
        measured = [row.gradients for row in self.rows if row.gradients and row.gradients.norms.any()]
        return max((rounding.relative(norm(one.gaps), norm(one.norms)) for one in measured), default=0.0)

    def as_noise(self) -> rounding.Noise:
        """For the table of a nudged twin against its original. A rare spike doesn't count; see `Gap.resembles`."""
        ratios = {("gradient", name): list(by_step.values()) for name, by_step in self.ratios.items()}
        for row in self.rows:
            for name, ratio in row.updates.ratios().items() if row.updates else ():
                ratios.setdefault(("update", name), []).append(ratio)
        typical = {key: float(np.percentile(values, 90)) for key, values in ratios.items()}
        return rounding.Noise(typical)
