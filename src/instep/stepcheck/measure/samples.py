"""Counts of which samples the ranks read. The reference is given the same ones, so most are the candidate's own."""

import itertools
from collections import Counter
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from instep.launch.samples import is_sliced, same_inputs
from instep.records.trace import Pass, Step
from instep.stepcheck.sides import Side


@dataclass(frozen=True)
class SameBatches:
    """The steps in which every rank had the same batch."""

    first_step: int
    share: float  # of the steps whose samples were seen
    samples: int  # distinct ones in them all
    batches: int  # distinct ones
    same_loss: bool
    from_a_loader: bool
    on_purpose: bool


@dataclass(frozen=True)
class IndexedEpoch:
    """An epoch whose indices all point into one data set."""

    first: Pass  # rank 0's
    last_step: int
    of_subsets: bool  # each rank holds a subset of its own
    shards: list[int]  # their sizes
    distinct: int
    repeats_within: int  # a shard
    only_the_end_repeats: bool  # the shards are disjoint once less than a global batch is taken off their ends


@dataclass(frozen=True)
class DeliveredEpoch:
    """For streams, and ranks that hold data sets of their own: the samples that were delivered."""

    first: Pass  # rank 0's
    finished: bool
    twice_in_a_row: int  # batches of rank 0, where it has different ones at all
    repeats_within: int  # a rank
    repeats_across: int
    same_on_every_rank: bool


@dataclass(frozen=True)
class EpochSizes:
    first: Pass  # the candidate's, on rank 0
    candidate: int
    reference: int
    reference_is_cut_short: bool  # a stream that the budget ended
    is_in_doubt: bool = False  # the reference got a larger batch, by which its script may count or size its data


@dataclass(frozen=True)
class RepeatedOrder:
    """A shuffled epoch in the order of the one before."""

    first_step: int
    samples: int


@dataclass(frozen=True)
class Samples:
    same_batches: SameBatches | None
    epochs: list[IndexedEpoch | DeliveredEpoch]  # none where each rank loads the global batch and keeps a slice
    sizes: list[EpochSizes]
    repeated_orders: list[RepeatedOrder]
    same_noise_at: int | None  # the first step in which all ranks draw from one random state


def count_samples(candidate: Side, reference: Side | None) -> Samples:
    candidate, reference = candidate.readers, reference and reference.readers
    sliced = any(is_sliced(passes[0], candidate.world) for passes in candidate.epochs)
    epochs = [] if sliced else candidate.epochs
    pairs = zip(epochs, reference.epochs if reference else [], strict=False)
    is_untold = bool(reference and reference.facts.enlarged and reference.is_keras)
    same_noise = (steps[0].step for steps in candidate.records if set.intersection(*(set(s.noise) for s in steps)))
    is_told = bool(reference and reference.facts.given_option)
    return Samples(
        same_batches=_same_batches(candidate, sliced),
        epochs=[_indexed(candidate, passes) or _delivered(passes) for passes in epochs],
        sizes=[_sizes(ours, theirs, is_untold, is_told) for ours, theirs in pairs if not _is_cut_short(ours)],
        repeated_orders=_repeated_orders(candidate),
        same_noise_at=next(same_noise, None),
    )


def _same_batches(side: Side, sliced: bool) -> SameBatches | None:
    def batch(step: Step) -> Counter[int]:
        return Counter(step.fetched if step.fetched and not sliced else [m for rows in step.inputs for m in rows])

    seen = [steps for steps in side.records if batch(steps[0])]
    alike = [steps for steps in seen if all(batch(step) == batch(steps[0]) for step in steps[1:])]
    if not alike:
        return None
    return SameBatches(
        first_step=alike[0][0].step,
        share=len(alike) / len(seen),
        samples=len({mark for steps in alike for mark in batch(steps[0])}),
        batches=len({tuple(batch(steps[0])) for steps in alike}),
        same_loss=all(len({step.loss for step in steps}) == 1 for steps in alike),
        from_a_loader=all(steps[0].fetched for steps in alike),
        on_purpose=_share_prompts(side, alike),
    )


def _share_prompts(side: Side, alike: list[list[Step]]) -> bool:
    """Each rank makes other inputs of them, and either the sampler repeats them or the ranks pool what they sample."""
    if all(same_inputs(steps[:1], steps[1:2]) for steps in alike):
        return False
    repeats = all(len(set(steps[0].fetched)) < len(steps[0].fetched) for steps in alike)
    return repeats or (side.facts.samples_choices and any(steps[0].collectives for steps in alike))


def _indexed(side: Side, passes: list[Pass]) -> IndexedEpoch | None:
    first = passes[0]
    one_dataset = first.dataset_mark is not None and len({(p.dataset_size, p.dataset_mark) for p in passes}) == 1
    subsets = not one_dataset and first.whole_mark is not None and len({p.whole_mark for p in passes}) == 1
    if side.world < 2 or not (one_dataset or subsets):
        return None
    if not (shards := _orders(side, "order-in-whole" if subsets else "order", passes)):
        return None
    later = [one.first_step for one in side.traces[0].passes if one.training and one.first_step > first.first_step]
    return IndexedEpoch(
        first=first,
        last_step=max(0, min(later, default=side.records[-1][0].step + 1 if side.records else 0) - 1),
        of_subsets=subsets,
        shards=[len(shard) for shard in shards],
        distinct=len(np.unique(np.concatenate(shards))),
        repeats_within=sum(map(_repeats, shards)),
        only_the_end_repeats=_only_the_end_repeats(shards, first.batch_size or 1),
    )


def _orders(side: Side, kind: str, passes: list[Pass]) -> list[NDArray[np.int64]]:
    """Every rank's indices, or none."""
    orders = [side.orders(kind, rank, one.number) for rank, one in zip(side.ranks, passes, strict=True)]
    known = [order for order in orders if order is not None]
    return known if len(known) == len(orders) else []


def _repeats(indices: NDArray[np.int64]) -> int:
    return len(indices) - len(np.unique(indices))


def _only_the_end_repeats(shards: list[NDArray[np.int64]], batch_size: int) -> bool:
    repeats = _repeats(np.concatenate(shards))
    if repeats >= batch_size * len(shards):
        return False
    cut = min(repeats, batch_size)
    return not repeats or not _repeats(np.concatenate([shard[: max(0, len(shard) - cut)] for shard in shards]))


def _delivered(passes: list[Pass]) -> DeliveredEpoch:
    batches = [tuple(batch) for batch in passes[0].fingerprints]
    twice = sum(a == b and len(set(a)) > 1 for a, b in itertools.pairwise(batches))
    seen = [Counter(mark for batch in one.fingerprints for mark in batch) for one in passes]
    return DeliveredEpoch(
        first=passes[0],
        finished=all(one.finished for one in passes),
        twice_in_a_row=twice if len(set(batches)) > 1 else 0,
        repeats_within=sum(counts.total() - len(counts) for counts in seen),
        repeats_across=sum(map(len, seen)) - len(set().union(*seen)),
        same_on_every_rank=all(counts.keys() == seen[0].keys() for counts in seen),
    )


def _is_cut_short(passes: list[Pass]) -> bool:
    return passes[0].dataset_size is None and not all(one.finished for one in passes)


def _sizes(ours: list[Pass], theirs: list[Pass], is_untold: bool, is_told: bool) -> EpochSizes:
    candidate, reference = (sum(map(_epoch_size, passes)) for passes in (ours, theirs))
    cut_short = ours[0].dataset_size is None and not all(one.finished for one in theirs)
    may_be_ours = is_untold or (is_told and ours[0].dataset_size != theirs[0].dataset_size)
    return EpochSizes(ours[0], candidate, reference, cut_short, may_be_ours and candidate < reference)


def _epoch_size(one: Pass) -> int:
    return one.whole_samples if one.whole_samples is not None else sum(map(len, one.fingerprints))


def _repeated_orders(side: Side) -> list[RepeatedOrder]:
    found = []
    for before, after in itertools.pairwise(side.epochs):
        if after[0].shuffled and before[0].dataset_mark == after[0].dataset_mark:
            then, now = _orders(side, "order", before), _orders(side, "order", after)
            if then and now and all(map(np.array_equal, then, now)):
                found.append(RepeatedOrder(after[0].first_step, sum(map(len, now))))
    return found
