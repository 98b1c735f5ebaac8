"""The shape of a gradient's gap: which factor, or which weights on the ranks' parts, would close it."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from instep.stepcheck.measure.gaps import Gap
from instep.stepcheck.measure.gradients import StepGradients
from instep.stepcheck.measure.rounding import is_about, relative
from instep.stepcheck.sides import Array, multiple, norm, whole_model

_EXACT_FIT, _COARSE_FIT = 3e-4, 8e-2
_CLEARLY = 3.0  # times the limit

Count = Literal["rank", "group", "accumulation", "micro-batch"]


@dataclass(frozen=True)
class Factor:
    """The gradients that are outside their limits are this multiple of the reference's."""

    value: float
    equals: Count | None  # a count of the training that it equals, or one over which it is
    everywhere: bool  # it fits the other tensors too
    gap: Gap


@dataclass(frozen=True)
class RanksApart:
    """The ranks step with different gradients."""

    gap: Gap
    from_reference: Gap  # of their mean, in the same tensors
    mean_matches: bool  # the reference's gradient, before clipping
    only_once_clipped: bool
    multiples: list[float] | None  # of rank 0's gradient, if they differ in nothing else


@dataclass(frozen=True)
class GradientGap:
    """The ranks agree on a gradient that is not the reference's."""

    gap: Gap
    recurs: bool  # in the earlier pair of trainings, if there was one
    norm_ratio: float  # of the first tensor, to the reference's
    only_after_clipping: bool
    apart_before_clipping: bool
    parts_shortened: bool  # the backward passes match, and each rank's part then shrinks by a factor of its own
    only_in_length: bool  # each tensor's gradient is a multiple of the reference's, and none by a count of the training
    kept: float | None  # the share of its backward passes' gradient that the reference steps with, if it is one
    shares: list[float] | None  # unequal ones, with which the ranks' backward passes add up to the reference's


def ranks_apart(step: StepGradients) -> RanksApart | None:
    if not (gap := step.between_ranks()):
        return None
    places = step.final.apart
    return RanksApart(
        gap=gap,
        from_reference=step.final.gap(places, step.candidate.ranks),
        mean_matches=bool((step.unclipped.gaps[places] <= step.unclipped.limits[places]).all()),
        only_once_clipped=step.clipped and not step.unclipped.apart,
        multiples=_multiples(step),
    )


def gradient_gap(step: StepGradients, gap: Gap, *, recurs: bool) -> GradientGap:
    telling = step.telling
    place = telling.outside[0]
    return GradientGap(
        gap=gap,
        recurs=recurs,
        norm_ratio=relative(norm(telling.mean[place]), norm(telling.reference[place])),
        only_after_clipping=step.clipped and not step.unclipped.outside,
        apart_before_clipping=bool(step.unclipped.apart),
        parts_shortened=_parts_shortened(step),
        only_in_length=_only_in_length(step),
        kept=_kept(step),
        shares=_shares(step),
    )


def factor(step: StepGradients) -> Factor | None:
    gradients = step.unclipped if step.unclipped.outside else step.final
    ours, theirs = gradients.mean[gradients.outside], gradients.reference[gradients.outside]
    if not theirs.any() or not ours.any():
        return None
    value = multiple(ours, theirs)
    equals = _count_equal_to(value, step)
    fits = (norm(ours - value * theirs) <= gradients.limits[gradients.outside] * max(1.0, abs(value))).all()
    if not fits or (np.count_nonzero(theirs) < 2 and not equals):  # some factor fits any single number
        return None
    if (gradients.gaps[gradients.outside] < _CLEARLY * gradients.limits[gradients.outside]).all() and not equals:
        return None  # any gap that is barely outside fits a factor near 1
    everywhere = (norm(gradients.mean - value * gradients.reference) <= gradients.limits * max(1, value)).all()
    return Factor(value, equals, bool(everywhere), gradients.gap(gradients.outside, step.candidate.ranks))


def _count_equal_to(value: float, step: StepGradients) -> Count | None:
    counts: list[tuple[float, Count]] = [
        (step.candidate.world / step.reference.world, "rank"),
        *((number, "group") for number in step.candidate.counts(step.reference)[1:]),
        (step.steps[0].backwards, "accumulation"),
        (step.reference.records[step.record][0].backwards, "accumulation"),
    ]
    if step.candidate.facts.pipelined:
        counts = [(number, "micro-batch" if count == "accumulation" else count) for number, count in counts]
    for number, count in counts:
        if number > 1 and any(is_about(value, one, coarse=step.coarse) for one in (number, 1 / number)):
            return count
    return None


def _only_in_length(step: StepGradients) -> bool:
    final = step.final
    seen = norm(final.reference) > _CLEARLY * final.limits
    ours, theirs = final.mean[seen], final.reference[seen]
    factors = np.array([multiple(*pair) for pair in zip(ours, theirs, strict=True)])
    if not len(factors) or factors.min() <= 0 or _count_equal_to(factors.max() / factors.min(), step):
        return False
    return bool((norm(ours - factors[:, None] * theirs) <= final.limits[seen] * np.maximum(1, factors)).all())


def _kept(step: StepGradients) -> float | None:
    parts = step.reference.parts(step.record)
    weights = _fit(parts.sum(axis=0)[None], step.like_a_part(step.final.reference)) if len(parts) else None
    return None if weights is None else float(weights[0])


def _shares(step: StepGradients) -> list[float] | None:
    parts, theirs = step.candidate.parts(step.record), step.reference.parts(step.record)
    target = theirs.sum(axis=0) if len(theirs) else step.like_a_part(step.unclipped.reference)
    closeness = _COARSE_FIT if step.coarse else _EXACT_FIT
    weights = _fit(parts, target, closeness)
    if (
        weights is None
        or not _unequal(weights, closeness)
        or norm(parts.sum(axis=0) - target) <= closeness * norm(target)
    ):
        return None
    return [float(share) for share in weights / weights.sum()]


def _parts_shortened(step: StepGradients) -> bool:
    if step.candidate.sharded:
        shards = step.candidate.sketches(step.record, "gradient", step.names, add_shards=False)
        parts = np.array([whole_model(step.names, shard) for shard in shards])
        weights = _fit(parts, whole_model(step.names, step.final.reference))
        return weights is not None and _unequal(weights)
    parts, theirs = step.candidate.parts(step.record), step.reference.parts(step.record).sum(axis=0)
    if not len(parts) or norm(parts.sum(axis=0) - theirs) > _EXACT_FIT * norm(theirs):
        return False
    weights = _fit(parts, step.like_a_part(step.final.mean))
    return weights is not None and _unequal(weights) and bool(weights.max() <= 1 + 1e-3)


def _multiples(step: StepGradients) -> list[float] | None:
    flat = step.final.ranks.reshape(step.candidate.world, -1)
    if np.count_nonzero(flat[0]) < 4 or not flat.any(axis=1).all():
        return None
    fitted = [float(weights[0]) for rank in flat if (weights := _fit(flat[:1], rank)) is not None]
    return fitted if len(fitted) == len(flat) else None


def _fit(parts: Array, target: Array, closeness: float = _EXACT_FIT) -> Array | None:
    """The weights with which the parts add up to the target, if they do so exactly and not for lack of dimensions."""
    parts = parts[parts.any(axis=1)]
    if not len(parts) or np.count_nonzero(target) < len(parts) + 2 or not np.isfinite(parts).all():
        return None
    weights = np.linalg.lstsq(parts.T, target, rcond=None)[0]
    return np.asarray(weights) if norm(weights @ parts - target) <= closeness / 10 * norm(target) else None


def _unequal(weights: Array, closeness: float = _EXACT_FIT) -> bool:
    return bool(weights.min() > -1e-3 and weights.max() > weights.min() * (1 + max(1e-3, closeness)))
