"""Faults in which samples the ranks read. The reference shares some of them, so these look at the candidate's own."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from instep.launch.samples import is_sliced
from instep.records.results import Finding, Severity
from instep.records.trace import Pass, Step
from instep.stepcheck.sides import Side

# All the indices of a rank's pass, by kind ("order", or "order-in-whole" for a subset), rank and pass number.
Orders = Callable[[str, int, int], NDArray[np.int64] | None]

_SHARD = "Give each rank its own part: DistributedSampler(dataset), or a slice such as [rank::world_size]."
_ONE_ORDER = "All ranks must cut their shards from one order: give the sampler the same seed and epoch on every rank."


def findings(candidate: Side, reference: Side | None, orders: Orders) -> list[Finding]:
    found: dict[str, Finding] = {}
    epochs = _epochs(candidate)
    sliced = any(is_sliced(passes[0], candidate.world) for passes in epochs)
    rules = [_same_batches(candidate, sliced), _same_order(candidate, epochs, orders), _same_randomness(candidate)]
    if not sliced:
        rules += [_coverage(candidate, passes, orders) for passes in epochs]
        rules.append(_missing(candidate, reference, epochs))
    for rule in rules:
        for finding in rule:
            found.setdefault(finding.cause, finding)
    if "not-sharded" in found:
        found.pop("shards-overlap", None)
        found.pop("samples-missing", None)
    return list(found.values())


def _epochs(side: Side) -> list[list[Pass]]:
    """The training passes that every rank made, each as the ranks recorded it."""
    per_rank = [[one for one in trace.passes if one.training] for trace in side.traces]
    return [list(passes) for passes in zip(*per_rank, strict=False)]


def _finding(side: Side, cause: str, step: int, message: str, hint: str, *, note: bool = False) -> Finding:
    severity: Severity = "note" if note else "fault"
    return Finding(
        cause=cause, stage="data", step=step, ranks=side.ranks, message=message, hint=hint, severity=severity
    )


def _same_batches(side: Side, sliced: bool) -> Iterator[Finding]:
    def batch(steps: list[Step], rank: int) -> Counter[int]:
        step = steps[rank]
        return Counter(step.fetched if step.fetched and not sliced else [m for rows in step.inputs for m in rows])

    told_apart = [steps for steps in side.records if batch(steps, 0)]
    alike = [steps for steps in told_apart if all(batch(steps, r) == batch(steps, 0) for r in range(1, side.world))]
    varied = len({mark for steps in alike for mark in batch(steps, 0)}) > 1
    # A model may see the same input on every rank while the ranks split the loss, as over the nodes of one graph.
    same_loss = all(len({step.loss for step in steps}) == 1 for steps in alike)
    evident = same_loss or all(steps[0].fetched for steps in alike) or len({tuple(batch(s, 0)) for s in alike}) > 1
    if side.world > 1 and varied and evident and len(alike) > len(told_apart) / 2:
        message = f"Every rank reads the same samples, so {side.world} ranks do the work of one."
        yield _finding(side, "not-sharded", alike[0][0].step, message, _SHARD)


def _coverage(side: Side, passes: list[Pass], orders: Orders) -> Iterator[Finding]:
    first = passes[0]
    one_dataset = first.dataset_mark is not None and len({(p.dataset_size, p.dataset_mark) for p in passes}) == 1
    subsets = not one_dataset and first.whole_mark is not None and len({p.whole_mark for p in passes}) == 1
    kind = "order-in-whole" if subsets else "order"
    indices = [orders(kind, rank, one.number) for rank, one in zip(side.ranks, passes, strict=True)]
    if side.world < 2 or not (one_dataset or subsets) or any(order is None for order in indices):
        yield from _overlap_as_read(side, passes)
        return
    shards = [order for order in indices if order is not None]
    total, distinct = sum(map(len, shards)), len(np.unique(np.concatenate(shards)))
    repeats_within = sum(len(shard) - len(np.unique(shard)) for shard in shards)
    repeats, global_batch = total - distinct, (first.batch_size or 1) * side.world
    never = (first.dataset_size or 0) - distinct
    last_step = first.first_step + _steps_in(side, first) - 1
    if not repeats:
        return
    if _only_the_end_repeats(shards, max(global_batch, side.world)) and distinct > len(shards[0]):
        message = f"The sampler repeats {repeats} of {distinct} samples, to even out the epoch's last batch."
        hint = "That is harmless in training; drop_last=True avoids it."
        yield _finding(side, "padded-samples", max(last_step, 0), message, hint, note=True)
    elif repeats_within:
        return  # drawn with replacement: repeats are meant
    elif subsets:
        message = f"The ranks hold different subsets of one data set, and {repeats} samples of an epoch come twice."
        hint = "Split the data alike on every rank: give random_split a generator with one seed."
        yield _finding(side, "shards-overlap", first.first_step, message, hint)
    elif all(len(shard) == distinct for shard in shards) or (never <= 0 and total > 0.9 * side.world * distinct):
        message = f"Every rank reads all {distinct} samples in each epoch."
        yield _finding(side, "not-sharded", first.first_step, message, _SHARD)
    elif total < 0.9 * side.world * (first.dataset_size or 0):
        message = f"In one epoch {repeats} samples are read again by another rank, and {never} of the data set by none."
        yield _finding(side, "shards-overlap", first.first_step, message, _ONE_ORDER)
    else:
        message = "Every rank reads nearly all of the data set in each epoch."
        yield _finding(side, "not-sharded", first.first_step, message, _SHARD)


def _only_the_end_repeats(shards: list[NDArray[np.int64]], global_batch: int) -> bool:
    """Padding: the shards are disjoint once a few samples are taken off their ends."""
    total = sum(map(len, shards))
    repeats = total - len(np.unique(np.concatenate(shards)))
    body = np.concatenate([shard[: max(0, len(shard) - min(repeats, global_batch // len(shards)))] for shard in shards])
    return repeats < global_batch and len(np.unique(body)) == len(body)


def _overlap_as_read(side: Side, passes: list[Pass]) -> Iterator[Finding]:
    """For streams, and ranks that hold data sets of their own: judged by the samples that were delivered."""
    batches = [[tuple(batch) for batch in one.fingerprints] for one in passes]
    step = passes[0].first_step
    twice = sum(a == b and len(set(a)) > 1 for a, b in zip(batches[0], batches[0][1:], strict=False))
    if passes[0].dataset_size is None and twice >= max(2, len(batches[0]) // 3) and len(set(batches[0])) > 1:
        hint = "Each of a loader's workers runs the whole stream: split it by torch.utils.data.get_worker_info()."
        yield _finding(side, "shards-overlap", step, "Each batch of the stream comes several times in a row.", hint)
        return
    seen = [Counter(mark for batch in rank for mark in batch) for rank in batches]
    within = sum(counts.total() - len(counts) for counts in seen)
    across = sum(map(len, seen)) - len(set().union(*seen))
    # Data may hold twins of its own, and an endless stream may draw with replacement.
    bounded = passes[0].dataset_size is not None or all(one.finished for one in passes)
    if bounded and not within and across > max(side.world * (passes[0].batch_size or 1) / 2, 8):
        everything = all(counts.keys() == seen[0].keys() for counts in seen)
        if everything:
            yield _finding(side, "not-sharded", step, "Every rank reads the same samples in each epoch.", _SHARD)
        else:
            message = f"In one epoch {across} samples are read again by another rank."
            yield _finding(side, "shards-overlap", step, message, _ONE_ORDER)


def _missing(side: Side, reference: Side | None, epochs: list[list[Pass]]) -> Iterator[Finding]:
    theirs = _epochs(reference) if reference else []
    for passes, others in zip(epochs, theirs, strict=False):
        if passes[0].dataset_size is None and not all(one.finished for one in passes):
            continue
        count, whole = (sum(map(_epoch_size, each)) for each in (passes, others))
        # drop_last may cost up to a global batch, and a sampler that evens out the ranks a sample each.
        if count <= whole - ((passes[0].batch_size or 1) + 1) * side.world or (count and count <= whole * 0.5):
            message = f"An epoch covers {count} samples over all ranks, where the reference's has {whole}."
            if passes[0].dataset_size is None and not all(one.finished for one in others):
                message = message.replace("has", "has at least")
            hint = "The data may be sharded twice, as by a DistributedSampler under Accelerate. Shard it in one place."
            yield _finding(side, "samples-missing", passes[0].first_step, message, hint)


def _epoch_size(one: Pass) -> int:
    return one.whole_samples if one.whole_samples is not None else sum(map(len, one.fingerprints))


def _same_order(side: Side, epochs: list[list[Pass]], orders: Orders) -> Iterator[Finding]:
    for before, after in itertools.pairwise(epochs):
        if not (after[0].shuffled and before[0].dataset_mark == after[0].dataset_mark):
            continue
        pairs = [
            (orders("order", r, a.number), orders("order", r, b.number))
            for r, a, b in zip(side.ranks, before, after, strict=True)
        ]
        if all(a is not None and b is not None and np.array_equal(a, b) for a, b in pairs):  # noqa: SIM102
            if sum(len(a) for a, _ in pairs if a is not None) >= 10:  # fewer could repeat by chance
                message = "Shuffling was asked for, but this epoch has the same order as the one before."
                hint = "Call sampler.set_epoch(epoch) before each epoch."
                yield _finding(side, "same-order-every-epoch", after[0].first_step, message, hint)


def _same_randomness(side: Side) -> Iterator[Finding]:
    for steps in side.records if side.world > 1 else []:
        if set.intersection(*(set(step.noise) for step in steps)):
            message = "All ranks draw the same random numbers, for dropout, augmentation or noise."
            hint = "Once the model is built, seed each rank differently: torch.manual_seed(seed + rank)."
            yield _finding(side, "same-randomness", steps[0].step, message, hint, note=True)
            return


def _steps_in(side: Side, one: Pass) -> int:
    later = [
        other.first_step for other in side.traces[0].passes if other.training and other.first_step > one.first_step
    ]
    return min(later, default=side.records[-1][0].step + 1 if side.records else 0) - one.first_step
