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
_OF_A_COARSE_LOSS = 1e-2


@dataclass(frozen=True)
class ReplayedStep:
    step: int
    ranks: list[int]  # that were replayed
    loss_ratio: float | None
    tensors: int = 0
    binds: bool = False  # the replay had all that the ranks had, so any gap counts
    binds_a_count: bool = False  # it had enough for a factor of the rank count to count
    is_of_a_mean: bool = False  # the ranks' loss is, as far as can be seen, and no sum
    own_gap: Gap | None = None  # in the ranks' own gradients, once a common factor is taken out
    own_factor: float = math.nan
    # Between what they step with and the mean of their own, if one process steps with a multiple of its own.
    reduction_gap: Gap | None = None
    factor: float | None = None  # from the loss to the optimizer, over one process's, unless clipping may have set it
    is_a_count: bool = False  # the rank count, or one over it
    leeway: float = 1.0  # of the factor. A count over all ranks weights a rank otherwise than its own count does

    @property
    def agrees(self) -> bool:
        factor = self.own_factor if self.factor is None else self.factor
        return not (self.own_gap or self.reduction_gap) and 1 / self.leeway < factor < self.leeway


@dataclass(frozen=True)
class UnequalMeans:
    """The ranks take a mean over unequal counts, and give it the same weight in their losses."""

    step: int
    line: str
    counts: list[int]


@dataclass(frozen=True)
class Replay:
    steps: list[ReplayedStep]
    coarse: bool
    collectives: bool  # feed the loss
    replaced: bool  # from a rank's samples and generator states, the script made other data than that rank
    unequal_means: UnequalMeans | None = None
    same_batches: bool = False  # on all ranks, before each mixed in its own noise

    @property
    def agreeing(self) -> list[ReplayedStep]:
        return [step for step in self.steps if step.agrees]


def compare_replay(candidate: Side, replay: Side, *, joined_gap: float = 0.0, may_be_a_sum: bool = False) -> Replay:
    """`joined_gap` is what rounding did to the whole gradient on a batch of another size, in float32."""
    rounded = rounding.on_a_repeated_batch(joined_gap, coarse=candidate.is_coarse)
    collectives = candidate.facts.synchronized_batchnorm or any(s.collectives for r in candidate.records for s in r)
    steps: list[ReplayedStep] = []
    for record, (ours, (theirs,)) in enumerate(zip(candidate.records, replay.records, strict=False)):
        in_turn = theirs.backwards == ours[0].backwards * candidate.world
        if theirs.step != ours[0].step or not (in_turn or theirs.backwards == ours[0].backwards):
            break
        ranks = candidate.ranks if in_turn else [theirs.step % candidate.world]
        with np.errstate(all="ignore"):
            steps += filter(None, [_compare(candidate, replay, record, ranks, rounded, may_be_a_sum)])
    pairs = zip(candidate.records, replay.records, strict=False)
    replaced = any(
        theirs.replaced and set(theirs.fetched) & {m for s in ours for m in s.fetched} for ours, (theirs,) in pairs
    )
    coarse = candidate.is_coarse or candidate.facts.half_reduction
    means = None if collectives else _unequal_means(candidate)
    return Replay(steps, coarse, collectives, replaced, means, _have_the_same_batches(candidate))


def compare_losses(candidate: Side, alone: Side) -> Replay:
    """Where a rank's own gradient can't be seen, its team's loss still shows whether it goes by the batch's size."""
    teams = candidate.layout.teams if candidate.layout else [(rank,) for rank in range(candidate.world)]
    steps = []
    for ours, (theirs,) in zip(candidate.records, alone.records, strict=False):
        ranks = list(teams[theirs.step % len(teams)])
        if theirs.loss and ours[ranks[0]].backwards == theirs.backwards:
            steps.append(ReplayedStep(theirs.step, ranks, fmean(ours[rank].loss or 0 for rank in ranks) / theirs.loss))
    return Replay(steps, candidate.is_coarse, collectives=False, replaced=False)


def _have_the_same_batches(side: Side) -> bool:
    """And new ones in each step: an input that stays, such as a graph, is no batch."""
    batches = [{tuple(step.clean_inputs) for step in steps} for steps in side.records if steps[0].clean_inputs]
    return all(len(one) == 1 for one in batches) and len(set().union(*batches)) > 2


def _unequal_means(side: Side) -> UnequalMeans | None:
    """A single sample's mean is its own, and an epoch's last batches may be unequal once."""
    found: list[UnequalMeans] = []
    for steps in side.records:
        for place in steps[0].means if all(step.samples != step.backwards for step in steps) else ():
            counts, weights = zip(*(step.means.get(place, (0, 0)) for step in steps), strict=True)
            if len(set(counts)) > 1 and all(weights) and math.isclose(min(weights), max(weights), rel_tol=1e-6):
                found.append(UnequalMeans(steps[0].step, place.rpartition(" ")[0], list(map(int, counts))))
                if len({step.samples for step in steps}) == 1 or found[0].step < found[-1].step:
                    return found[0]
    return None


def _compare(
    candidate: Side, replay: Side, record: int, ranks: list[int], rounded: float, may_be_a_sum: bool
) -> ReplayedStep | None:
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
    is_answered = theirs.answered == sum(steps[rank].collectives for rank in ranks)
    if not candidate.is_keras:
        has_its_batch = _goes_by_the_ranks_batch(candidate, replay)
    else:
        has_its_batch = theirs.likeness == "repeated" or not may_be_a_sum
    is_alike = is_answered and not candidate.facts.synchronized_batchnorm and has_its_batch
    loss = fmean(steps[rank].loss or 0.0 for rank in ranks)
    loss_ratio = loss / theirs.loss if loss and theirs.loss else None
    # In half precision a scaled number rounds otherwise, so the loss must show that it is no common factor.
    is_exact_enough = not coarse or not any(
        math.isclose(loss_ratio or 1, factor, rel_tol=_OF_A_COARSE_LOSS) for factor in (1, *counts)
    )
    is_exact = theirs.likeness == "exact" or (theirs.likeness == "scaled" and is_exact_enough)
    if theirs.likeness == "repeated":
        whole = own[ranks].mean(axis=0).ravel()
        is_exact = not own_gap or bool(norm(whole - own_factor * alone.ravel()) > rounded * norm(whole))
    return ReplayedStep(
        step=theirs.step,
        ranks=ranks,
        tensors=len(names),
        binds=is_alike and not has_collectives and is_exact,
        binds_a_count=is_alike and theirs.likeness != "unlike",
        is_of_a_mean=_is_of_a_mean(candidate, record),
        own_gap=own_gap,
        own_factor=own_factor,
        reduction_gap=None if other_shape else reduction_gap,
        factor=factor if is_unscaling and not other_shape else None,
        is_a_count=is_a_count,
        leeway=candidate.world**0.5 if has_collectives else _LEEWAY,
        loss_ratio=loss_ratio,
    )


def _is_of_a_mean(side: Side, record: int) -> bool:
    """Only PyTorch shows a loss's terms. Dividing by the accumulation count alone makes no mean."""
    step = side.records[record][0]
    divides = any(count > 1 and count != step.backwards for count, _ in step.means.values())
    return divides or side.is_keras


def _fit(names: list[str], ours: Array, terms: Array, coarse: bool) -> tuple[float, Gap | None]:
    """The factor on the terms' mean that fits the most tensors, and the gap that it leaves in the others."""
    mean, sizes = terms.mean(axis=0), norm(terms).mean(axis=0)  # rounding goes by the terms, which may cancel
    each = [multiple(one, other) for one, other in zip(ours, mean, strict=True) if other.any()]
    factors = [multiple(ours, mean), 1.0, float(np.median(each))]
    limits = rounding.gradient_limits(sizes, coarse=coarse)
    fits = [(factor, first_gap(names, ours[None], factor * mean, abs(factor) * limits)) for factor in factors]
    return min(fits, key=lambda fit: len(fit[1].each) if fit[1] else 0)


def _goes_by_the_ranks_batch(candidate: Side, replay: Side) -> bool:
    """Alone, the script asks for a rank's batch, or for the global one, whose size a replay can replace."""
    ours, theirs = (
        [one.batch_size or 0 for one in side.traces[0].passes if one.training] for side in (candidate, replay)
    )
    return theirs[:1] in (ours[:1], [size * candidate.world for size in ours[:1]])
