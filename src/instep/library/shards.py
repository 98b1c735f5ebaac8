"""This rank's batches of an evaluation, such that all ranks together see each sample once."""

from __future__ import annotations

import contextlib
import copy
import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from instep.library.ranks import gather
from instep.library.values import is_instance


@contextlib.contextmanager
def without_padding(batches: Iterable[Any]) -> Iterator[Iterator[tuple[Any, int | None]]]:
    """Each batch to evaluate, with its number of samples where a loader tells. Every rank must call this.

    The padding is taken out of the indices, before any sample is read: a batch of any make can then be used whole.
    """
    loader = _loader_in(batches)
    indices, suspect = _indices(loader) if loader is not None else (None, False)
    own = (os.urandom(8), indices if suspect else None)
    everyone = gather(own)
    if loader is None or indices is None:
        with _closing(batches) as iterator:
            yield ((batch, None) for batch in iterator)
        return
    if suspect:
        rank = [mark for mark, _ in everyone].index(own[0])
        indices = _first_uses([theirs or [] for _, theirs in everyone], rank, len(loader.dataset))
    batched = loader.batch_sampler is not None
    order = (
        {"batch_sampler": [batch for batch in indices if batch]}
        if batched
        else {"sampler": [i for (i,) in filter(None, indices)]}
    )
    settings = dict(vars(loader))
    # DataLoader refuses to have these assigned once it is made.
    vars(loader).update(order, collate_fn=_Counting(loader.collate_fn, batched), persistent_workers=False)
    try:
        with _closing(batches) as iterator:
            yield iterator
    finally:
        vars(loader).update(settings)


class _Counting:
    """Collates as the loader does, and passes on how many samples went in."""

    def __init__(self, collate: Callable[[Any], Any], batched: bool) -> None:
        self._collate, self._batched = collate, batched

    def __call__(self, samples: Any) -> tuple[Any, int | None]:
        return self._collate(samples), len(samples) if self._batched and isinstance(samples, list) else None


@contextlib.contextmanager
def _closing(batches: Iterable[Any]) -> Iterator[Iterator[Any]]:
    iterator = iter(batches)
    try:
        yield iterator
    finally:
        if hasattr(iterator, "close"):
            iterator.close()
        elif hasattr(iterator, "_shutdown_workers") and not getattr(batches, "persistent_workers", False):
            iterator._shutdown_workers()


def _loader_in(batches: Any) -> Any:
    """The DataLoader over a map-style data set, also from inside tqdm or Accelerate's wrapper."""
    if is_instance(batches, "torch.utils.data.dataloader", "_BaseDataLoaderIter"):
        sampler = getattr(batches._index_sampler, "sampler", batches._index_sampler)
        if getattr(sampler, "num_replicas", 1) > 1:
            raise TypeError("Give the Evaluator the DataLoader, not iter(loader), so that it can leave out padding.")
    batches = getattr(batches, "iterable", batches)
    if is_instance(batches, "accelerate.data_loader", "DataLoaderDispatcher"):
        return None  # one rank reads for all
    batches = getattr(batches, "base_dataloader", batches)
    if not is_instance(batches, "torch.utils.data", "DataLoader"):
        return None
    return None if is_instance(batches.dataset, "torch.utils.data", "IterableDataset") else batches


def _indices(loader: Any) -> tuple[list[list[Any]] | None, bool]:
    """The indices by batch, and whether a sampler of unknown ways has divided them among the ranks."""
    data = sys.modules["torch.utils.data"]
    batcher = loader.batch_sampler
    if batcher is not None and type(batcher) is not data.BatchSampler:
        inner = getattr(batcher, "sampler", None)
        return [list(batch) for batch in batcher], _divides(batcher) or _divides(inner)
    sampler = loader.sampler if batcher is None else batcher.sampler
    stock = type(sampler).__iter__ is data.DistributedSampler.__iter__
    if stock:
        # It deals the samples out in turn, and then either repeats some or drops some. Do neither.
        whole = copy.copy(sampler)
        whole.rank, whole.num_replicas, whole.num_samples = 0, 1, len(sampler.dataset)
        whole.total_size = whole.num_samples
        order = list(whole)[sampler.rank :: sampler.num_replicas]
    else:
        order = list(sampler)
    if batcher is None and any(isinstance(index, list) for index in order[:1]):
        return None, False  # the data set makes the batches
    size = 1 if batcher is None else batcher.batch_size
    return [order[start : start + size] for start in range(0, len(order), size)], not stock and _divides(sampler)


def _divides(sampler: Any) -> bool:
    return any(hasattr(sampler, name) for name in ("num_replicas", "num_processes", "world_size"))


def _first_uses(everyone: list[list[list[Any]]], rank: int, samples: int) -> list[list[Any]]:
    """If the ranks hold more indices than there are samples, each index stays only where it comes first."""
    if sum(len(batch) for theirs in everyone for batch in theirs) <= samples:
        return everyone[rank]
    seen: set[Any] = set()
    kept = []
    for batches in itertools.zip_longest(*everyone, fillvalue=()):
        for owner, batch in enumerate(batches):
            fresh = [index for index in dict.fromkeys(batch) if index not in seen]
            seen.update(fresh)
            if owner == rank:
                kept.append(fresh)
    return kept
