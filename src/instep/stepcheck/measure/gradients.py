"""One step's gradients: between the ranks, and against the reference's."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from instep.stepcheck.measure import rounding
from instep.stepcheck.measure.gaps import Gap
from instep.stepcheck.measure.rounding import Noise, relative
from instep.stepcheck.sides import Array, Side, names_in, norm, whole_model


@dataclass
class Gradients:
    """Both sides' gradients at one stage of one step."""

    names: list[str]
    ranks: Array  # [rank, tensor, bucket]
    reference: Array  # [tensor, bucket]
    limits: Array

    @cached_property
    def mean(self) -> Array:
        return np.asarray(self.ranks.mean(axis=0))

    @cached_property
    def gaps(self) -> Array:
        return np.asarray(norm(self.mean - self.reference))

    @cached_property
    def outside(self) -> list[int]:
        return [int(place) for place in np.flatnonzero(self.gaps > self.limits)]

    @cached_property
    def apart(self) -> list[int]:
        return [int(place) for place in np.flatnonzero(rounding.ranks_apart(self.ranks).any(axis=0))]

    def gap(self, places: list[int], ranks: list[int]) -> Gap:
        """Of the ranks' mean from the reference, in those tensors."""
        sizes = {place: float(norm(self.reference[place]) or norm(self.mean[place])) for place in places}
        each = {self.names[place]: relative(self.gaps[place], size) for place, size in sizes.items()}
        place = places[-1]  # the first in the backward pass, which hands a gap on to all the earlier layers
        first, limit = self.names[place], relative(self.limits[place], sizes[place])
        return Gap(first, each[first], limit, ranks, each, len(self.names))


@dataclass
class StepGradients:
    candidate: Side
    reference: Side
    record: int
    noise: Noise

    def __post_init__(self) -> None:
        self.steps = self.candidate.records[self.record]
        unheld = set(self.steps[0].unheld)
        both = [*self.steps, *self.reference.records[self.record]]
        self.names = [name for name in names_in(both, "gradient") if name not in unheld]
        self.coarse = self.candidate.is_coarse or self.reference.is_coarse
        self.final = self._at("gradient")
        self.clipped = any(step.before_clipping for step in both)
        self.unclipped = self._at("before_clipping") if self.clipped else self.final

    def _at(self, field: str) -> Gradients:
        reference = self.reference.sketches(self.record, field, self.names).mean(axis=0)
        limits = self.noise.widen("gradient", self.names, rounding.gradient_limits(norm(reference), coarse=self.coarse))
        ranks = self.candidate.sketches(self.record, field, self.names)
        if self._is_reduced_by_the_optimizer:
            ranks[:] = ranks.mean(axis=0)
        return Gradients(self.names, ranks, reference, limits)

    @cached_property
    def _is_reduced_by_the_optimizer(self) -> bool:
        """Then the ranks make the same update from their own gradients."""
        if not self.candidate.facts.reduces_in_step:
            return False
        return not rounding.ranks_apart(self.candidate.sketches(self.record, "update", self.names)).any()

    @cached_property
    def telling(self) -> Gradients:
        """Clipping hides a constant factor, so what came before it counts too, if it was already reduced."""
        before, after = self.unclipped, self.final
        if before.outside:
            return after if before.apart else before
        within_the_norms_rounding = after.gaps <= after.limits + rounding.OF_A_NORM * norm(after.reference)
        return before if within_the_norms_rounding.all() and self.clipped and not before.apart else after

    @cached_property
    def losses(self) -> "Losses | None":
        ours, theirs = self.candidate.loss(self.record), self.reference.loss(self.record)
        if ours is None or theirs is None:
            return None
        # A script that sums the ranks' gradients by hand also sums their losses.
        factors = [1, *self.candidate.counts(self.reference)]
        if self.candidate.facts.pipelined:  # its schedule divides the gradients by the micro-batches, and not the loss
            passes = [_loss_passes(side, self.record) for side in (self.reference, self.candidate)]
            factors += [factor * passes[0] / passes[1] for factor in factors]
        limit = rounding.OF_A_VALUE * (rounding.IN_HALF_PRECISION if self.coarse else 1 / 5)
        close = [math.isclose(ours * one, theirs, rel_tol=limit, abs_tol=1e-7) for one in factors]
        return Losses(ours, theirs, agree=any(close), are_equal=close[0])

    @property
    def same_loss(self) -> bool:
        return self.losses is not None and self.losses.agree

    def like_a_part(self, sketches: Array) -> Array:
        """The tensors' sketches, in the form of `Step.parts`."""
        covered = self.reference.facts.parts_cover
        return whole_model(self.names, sketches * np.isin(self.names, covered or self.names)[:, None])

    def between_ranks(self) -> Gap | None:
        ranks = self.final.ranks
        each = {
            self.names[place]: relative(norm(ranks[:, place] - ranks[0, place]).max(), norm(ranks[:, place]).max())
            for place in self.final.apart
        }
        if not each:
            return None
        first = list(each)[-1 if self.candidate.is_split else 0]  # there, a gap is handed on backwards
        return Gap(first, each[first], rounding.BETWEEN_RANKS, self.candidate.ranks, each, len(self.names))


def _loss_passes(side: Side, record: int) -> float:
    """The backward passes of one stage."""
    return max(1, side.records[record][0].backwards) / (len(side.traces[0].facts.stages) or 1)


@dataclass(frozen=True)
class Losses:
    candidate: float  # the mean over its ranks
    reference: float
    agree: bool  # as they are, or summed over the ranks
    are_equal: bool
