"""Samples that more than one rank reads."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from instep.stepcheck.evidence import Evidence, Rule
from instep.stepcheck.layouts.batches import idle_team
from instep.stepcheck.measure.samples import DeliveredEpoch, IndexedEpoch
from instep.stepcheck.measure.table import Table
from instep.stepcheck.sides import Side


@dataclass(kw_only=True)
class NotSharded(Evidence):
    """Every rank reads the same samples."""

    cause = "not-sharded"
    stage = "data"
    explains = ("shards-overlap", "samples-missing")

    seen_in: Literal["batches", "all-indices", "nearly-all-indices", "delivered-samples"]
    samples: int | None = None  # distinct indices


@dataclass(kw_only=True)
class Overlap(Evidence):
    """Within an epoch, some samples come twice."""

    cause = "shards-overlap"
    stage = "data"

    seen_in: Literal["subsets", "indices", "delivered-samples"]
    repeats: int
    unread: int | None = None  # indices of the data set


@dataclass(kw_only=True)
class WorkersRepeat(Evidence):
    """Each of a loader's workers runs the whole stream."""

    cause = "shards-overlap"
    stage = "data"


@dataclass(kw_only=True)
class Padded(Evidence):
    """The sampler repeats a few samples to even out the last batch."""

    cause = "padded-samples"
    stage = "data"
    weight = "note"

    repeats: int
    samples: int


def find(table: Table) -> Iterator[Evidence]:
    side, same = table.candidate.readers, table.samples.same_batches
    if ranks := idle_team(table.candidate):
        yield NotSharded(step=0, ranks=ranks, seen_in="batches")
    if same and same.on_purpose:
        return
    # A model may see the same input on every rank while the ranks split the loss, as over the nodes of one graph.
    evident = same and (same.same_loss or same.from_a_loader or same.batches > 1)
    if same and evident and side.world > 1 and same.samples > 1 and same.share > 0.5:
        yield NotSharded(step=same.first_step, ranks=side.ranks, seen_in="batches")
    if table.replay and table.replay.same_batches and not (side.epochs or side.facts.samples_choices):
        yield NotSharded(step=0, ranks=side.ranks, seen_in="batches")
    for epoch in table.samples.epochs:
        found = _by_indices(epoch, side) if isinstance(epoch, IndexedEpoch) else _as_delivered(epoch, side)
        # Under TensorFlow, `pipelines` judges repeats against the reference's.
        if found and not (side.on_tensorflow and isinstance(found, Overlap | WorkersRepeat)):
            yield found


def _by_indices(epoch: IndexedEpoch, side: Side) -> Evidence | None:
    step, ranks, distinct = epoch.first.first_step, side.ranks, epoch.distinct
    total, size = sum(epoch.shards), epoch.first.dataset_size or 0
    if not (repeats := total - distinct):
        return None
    if epoch.only_the_end_repeats and distinct > epoch.shards[0]:
        return Padded(step=epoch.last_step, ranks=ranks, repeats=repeats, samples=distinct)
    if epoch.repeats_within:
        return None  # drawn with replacement: repeats are meant
    if epoch.of_subsets:
        return Overlap(step=step, ranks=ranks, seen_in="subsets", repeats=repeats)
    if set(epoch.shards) == {distinct} or (size <= distinct and total > 0.9 * side.world * distinct):
        return NotSharded(step=step, ranks=ranks, seen_in="all-indices", samples=distinct)
    if total < 0.9 * side.world * size:
        return Overlap(step=step, ranks=ranks, seen_in="indices", repeats=repeats, unread=size - distinct)
    return NotSharded(step=step, ranks=ranks, seen_in="nearly-all-indices", samples=distinct)


def _as_delivered(epoch: DeliveredEpoch, side: Side) -> Evidence | None:
    first, step, ranks = epoch.first, epoch.first.first_step, side.ranks
    if first.dataset_size is None and epoch.twice_in_a_row >= max(2, len(first.fingerprints) // 3):
        return WorkersRepeat(step=step, ranks=ranks)
    # Data may hold twins of its own, and an endless stream may draw with replacement.
    bounded = first.dataset_size is not None or epoch.finished
    if not bounded or epoch.repeats_within or epoch.repeats_across <= max(side.world * (first.batch_size or 1) / 2, 8):
        return None
    if epoch.same_on_every_rank:
        return NotSharded(step=step, ranks=ranks, seen_in="delivered-samples")
    return Overlap(step=step, ranks=ranks, seen_in="delivered-samples", repeats=epoch.repeats_across)


RULE = Rule(find, (NotSharded, Overlap, WorkersRepeat, Padded))
