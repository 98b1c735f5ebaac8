"""The ranks against one process that computed what one of them did in each step.

It shows what each rank computes, in the script's own precision and with its randomness, and what becomes of that on the
way to the optimizer. It can't show whether the objective depends on how the batch is split.
"""

import math
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from instep.stepcheck.measure import rounding
from instep.stepcheck.measure.gaps import Gap, first_gap
from instep.stepcheck.sides import Array, Side, multiple, norm

_LEEWAY = 1 + rounding.OF_ITSELF * rounding.IN_HALF_PRECISION


@dataclass(frozen=True)
class ReplayedStep:
    step: int
    ranks: list[int]  # that were replayed
    tensors: int
    binds: bool  # the replay had all that the ranks had, so any gap counts
    binds_a_count: bool  # it had enough for a factor of the rank count to count
    binds_on_average: bool  # a collective may feed the loss, but the replay made the ranks' data itself
    own_gap: Gap | None  # in the ranks' own gradients, once a common factor is taken out
    own_factor: float
    # Between what they step with and the mean of their own, if one process steps with a multiple of its own.
    reduction_gap: Gap | None
    factor: float | None  # from the loss to the optimizer, over one process's. None where clipping may have set it
    is_a_count: bool  # the rank count, or one over it
    loss_ratio: float | None
    leeway: float  # of the factor. A count over all ranks weights a rank otherwise than its own count does

    @property
    def agrees(self) -> bool:
        factor = self.own_factor if self.factor is None else self.factor
        return not (self.own_gap or self.reduction_gap) and 1 / self.leeway < factor < self.leeway


@dataclass(frozen=True)
class Replay:
    steps: list[ReplayedStep]
    coarse: bool
    collectives: bool  # feed the loss
    replaced: bool  # from a rank's samples and generator states, the script made other data than that rank

    @property
    def agreeing(self) -> list[ReplayedStep]:
        return [step for step in self.steps if step.agrees]


def compare_replay(candidate: Side, replay: Side) -> Replay:
    collectives = candidate.facts.synchronized_batchnorm or any(s.collectives for r in candidate.records for s in r)
    steps: list[ReplayedStep] = []
    for record, (ours, (theirs,)) in enumerate(zip(candidate.records, replay.records, strict=False)):
        in_turn = theirs.backwards == ours[0].backwards * candidate.world
        if theirs.step != ours[0].step or not (in_turn or theirs.backwards == ours[0].backwards):
            break
        ranks = candidate.ranks if in_turn else [theirs.step % candidate.world]
        with np.errstate(all="ignore"):
            steps += filter(None, [_compare(candidate, replay, record, ranks)])
    pairs = zip(candidate.records, replay.records, strict=False)
    replaced = any(
        theirs.replaced and set(theirs.fetched) & {m for s in ours for m in s.fetched} for ours, (theirs,) in pairs
    )
    return Replay(steps, candidate.is_coarse or candidate.facts.half_reduction, collectives, replaced)


def _compare(candidate: Side, replay: Side, record: int, ranks: list[int]) -> ReplayedStep | None:
    steps, theirs, coarse = candidate.records[record], replay.records[record][0], candidate.is_coarse
    names = [name for name in steps[0].gradient if name in theirs.own and any(name in step.own for step in steps)]
    own, alone = (side.sketches(record, "own", names, add_shards=False) for side in (candidate, replay))
    stepped, stepped_alone = (side.sketches(record, "before_clipping", names) for side in (candidate, replay))
    if not all(one.any() and np.isfinite(one).all() for one in (own[ranks], alone, stepped, stepped_alone)):
        return None
    own_factor, own_gap = _fit(names, own[ranks].mean(axis=0), alone, coarse)
    coarse_sum = candidate.facts.half_reduction or bool(candidate.facts.low_precision)
    reducing, reduction_gap = _fit(names, stepped.mean(axis=0), own, coarse_sum)
    passing, other_shape = _fit(names, stepped_alone[0], alone, coarse_sum)
    factor = own_factor * reducing / passing if passing else math.nan
    counts = (candidate.world, 1 / candidate.world)
    is_a_count = any(rounding.is_about(factor, count, coarse=coarse or coarse_sum) for count in counts)
    # A loss scaler divides by a power of two. Any other number may come from the data, as in clipping by hand.
    is_unscaling = passing > 0 and math.isclose(passing, 2.0 ** round(math.log2(passing)), rel_tol=1e-3)
    has_collectives = candidate.facts.synchronized_batchnorm or any(step.collectives for step in steps)
    is_alike = not has_collectives and _has_the_same_batch_size(candidate, replay)
    loss = fmean(steps[rank].loss or 0.0 for rank in ranks)
    return ReplayedStep(
        step=theirs.step,
        ranks=ranks,
        tensors=len(names),
        binds=is_alike and (theirs.likeness == "exact" or (theirs.likeness == "scaled" and not coarse)),
        binds_a_count=is_alike and theirs.likeness != "unlike",
        binds_on_average=has_collectives and not theirs.replaced and _has_the_same_batch_size(candidate, replay),
        own_gap=own_gap,
        own_factor=own_factor,
        reduction_gap=None if other_shape else reduction_gap,
        factor=factor if is_unscaling and not other_shape else None,
        is_a_count=is_a_count,
        leeway=candidate.world**0.5 if has_collectives else _LEEWAY,
        loss_ratio=loss / theirs.loss if loss and theirs.loss else None,
    )


def _fit(names: list[str], ours: Array, terms: Array, coarse: bool) -> tuple[float, Gap | None]:
    """The factor on the terms' mean that fits the most tensors, and the gap that it leaves in the others."""
    mean, sizes = terms.mean(axis=0), norm(terms).mean(axis=0)  # rounding goes by the terms, which may cancel
    each = [multiple(one, other) for one, other in zip(ours, mean, strict=True) if other.any()]
    factors = [multiple(ours, mean), 1.0, float(np.median(each))]
    limits = rounding.gradient_limits(sizes, coarse=coarse)
    fits = [(factor, first_gap(names, ours[None], factor * mean, abs(factor) * limits)) for factor in factors]
    return min(fits, key=lambda fit: len(fit[1].each) if fit[1] else 0)


def _has_the_same_batch_size(candidate: Side, replay: Side) -> bool:
    """A script that takes the global batch when it is alone may also divide by that."""
    ours, theirs = ([one.batch_size for one in side.traces[0].passes if one.training] for side in (candidate, replay))
    return ours[:1] == theirs[:1]
