"""Follows every DataLoader: which batches it serves."""

from __future__ import annotations

import collections
import itertools
import sys
import time
import weakref
from collections.abc import Iterator
from typing import Any

from torch.utils import data
from torch.utils.data import dataloader
from torch.utils.data._utils import fetch

from instep.probe import batch_size, recorder
from instep.probe.hooks import wrap
from instep.probe.torch import draws, epochs, fetching, identities, passes
from instep.probe.torch.fetching import Fetched, Order
from instep.probe.torch.passes import Epoch
from instep.records.trace import Pass

WATCHED_STEPS = 3  # of a full run, in which its samples are fingerprinted; later steps cost next to nothing

_passes_made: collections.Counter[str] = collections.Counter()
next_pass_number, _batch_numbers = itertools.count().__next__, itertools.count()


class Tap:
    """Stands between a loader and its batch sampler."""

    def __init__(self, loader: Any) -> None:
        self._loader, self._sampler = loader, loader.batch_sampler
        self._key, self._site = identities.identify(loader)
        self._is_stream = isinstance(loader.dataset, data.IterableDataset)
        self.epoch: Epoch | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sampler, name)

    def __len__(self) -> int:
        entry = self._entry(
            _passes_made[self._key] - any(e.record.loader == self._key and passes.is_live(e) for e in passes.under_way)
        )
        if entry and entry["training"] and entry["length"] and not self._own_size():
            return int(-(-entry["length"] // entry["take"]) * entry["give"])
        if entry and entry["listed"] and not self._is_stream:
            entry["own_length"] = entry.get("own_length") or len(self._listed(entry))
            return int(entry["own_length"])
        return len(self._sampler) - self._drop()

    def __iter__(self) -> Iterator[list[Any]]:
        this, loader = recorder.current(), self._loader
        ordinal = _passes_made[self._key]
        _passes_made[self._key] += 1
        size = None if self._is_stream else _length(loader.dataset)
        record = Pass(next_pass_number(), self._key, self._site, size, batch_size=self._batch_size())
        record.shuffled, record.first_step = _shuffles(self._sampler), this.steps
        if size and this.plan.controls.pinned_weights:
            record.dataset_mark = fetching.mark_dataset(loader.dataset, size)
        epoch = self.epoch = Epoch(record)
        passes.under_way.append(epoch)
        entry = self._entry(ordinal)
        for batch in self._batches(epoch, entry if ordinal < len(self._entries()) else None):
            epoch.sizes.append(len(batch))
            if this.plan.controls.pinned_weights or (this.steps < WATCHED_STEPS and record.batches < 64):
                batch = batch if isinstance(batch, Order) else Order(epochs.plain(batch))
                batch.rank, batch.number, batch.epoch = this.rank, next(_batch_numbers), ordinal
            elif isinstance(batch, Order):
                batch = list(batch)
            if not this.plan.is_reference and record.whole_samples is None:
                epoch.served.append(list(batch))
            yield batch

    def _batches(self, epoch: Epoch, entry: dict[str, Any] | None) -> Any:
        this, record, length = recorder.current(), epoch.record, self._listable_length()
        if entry and entry["listed"]:
            record.whole_samples, listed = self._natural_samples(), self._listed(entry)
            record.length = _length(listed)
            return listed
        record.length = _length(self._sampler)
        if length is None or not this.plan.controls.pinned_weights:
            return self._sampler
        batches = [epochs.plain(batch) for batch in self._sampler]
        record.whole_samples, record.dropped = sum(map(len, batches)), self._drop()
        record.length = length - record.dropped
        if not this.plan.is_reference:
            epochs.save_order(this.files.data("order", this.rank, record.number), batches)
            self._save_order_in_whole(record, batches)
        epoch.served = batches[:1] + batches[1 + record.dropped :]
        return epoch.served

    def _save_order_in_whole(self, record: Pass, batches: list[list[Any]]) -> None:
        """Ranks may hold different subsets of one data set: disjoint shards, or splits that were drawn apart."""
        this, whole, indices = recorder.current(), self._loader.dataset, list(itertools.chain(*batches))
        while isinstance(whole, data.Subset):
            within = epochs.plain(whole.indices)
            whole, indices = whole.dataset, [within[index] for index in indices]
        if whole is not self._loader.dataset and (size := _length(whole)):
            record.whole_mark = fetching.mark_dataset(whole, size)
            epochs.save_order(this.files.data("order-in-whole", this.rank, record.number), [indices])

    def _listed(self, entry: dict[str, Any]) -> Any:
        """A reference's batches for one of the candidate's passes."""
        if entry["training"]:
            batches = epochs.candidates_batches(entry, self._own_size())
            if self._is_stream and not recorder.current().guide["exported"]:
                # A stream's indices only count its samples, and it ends where it ends.
                first = next(batches, Order([None]))
                return (Order(first) for _ in itertools.count())
            if entry["dataset_size"] == _length(self._loader.dataset) or recorder.current().guide["exported"]:
                return list(batches)
            return list(itertools.islice(self._sampler, entry["length"]))
        if entry["dataset_size"] != _length(self._loader.dataset):
            return list(itertools.islice(self._sampler, entry["length"] if entry["dropped"] else None))
        left_out = epochs.indices_left_out(entry)
        kept = [index for batch in self._sampler for index in epochs.plain(batch) if index not in left_out]
        size = entry["batch_size"] or self._batch_size() or 1
        return [kept[start : start + size] for start in range(0, len(kept), size)]

    def _own_size(self) -> int | None:
        """The reference's batch size, if its own arguments set one."""
        rule, size = recorder.current().guide.get("own_batch"), self._batch_size()
        theirs = self._counterpart().get("batch_size")
        return size if rule == "always" or (rule == "if-changed" and size != theirs) else None

    def _counterpart(self) -> dict[str, Any]:
        if not recorder.current().plan.is_reference:
            return {}
        size = None if self._is_stream else _length(self._loader.dataset)
        return identities.counterpart(self._key, self._site, size, _shuffles(self._sampler))

    def _entries(self) -> list[dict[str, Any]]:
        return self._counterpart().get("passes", [])  # type: ignore[no-any-return]

    def _entry(self, ordinal: int) -> dict[str, Any] | None:
        entries = self._entries()
        return entries[min(ordinal, len(entries) - 1)] if entries else None

    def _listable_length(self) -> int | None:
        length = None if self._is_stream else _length(self._sampler)
        return length if length is not None and length * (self._batch_size() or 1) <= epochs.MOST_SAMPLES else None

    def _drop(self) -> int:
        plan, length = recorder.current().plan, self._listable_length()
        if not length or not plan.controls.pinned_weights or plan.is_reference:
            return 0
        # Schedules are often sized by a loader that Accelerate has yet to shard, so it must shrink in proportion.
        state = getattr(sys.modules.get("accelerate.state"), "AcceleratorState", None)
        plain = type(self._sampler) is data.BatchSampler and not hasattr(self._sampler.sampler, "num_replicas")
        shards = state().num_processes if plain and state and state._shared_state else 1
        return int(shards * epochs.batches_to_drop(self._key, -(-length // shards)))

    def _batch_size(self) -> int | None:
        inner = getattr(self._sampler, "batch_sampler", self._sampler)
        return self._loader.batch_size or getattr(inner, "batch_size", None)

    def _natural_samples(self) -> int | None:
        if self._listable_length() is None or not recorder.current().plan.controls.pinned_weights:
            return None
        return (
            _length(self._sampler.sampler) if type(self._sampler) is data.BatchSampler else sum(map(len, self._sampler))
        )


def _length(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError, OverflowError):
        return None


def _shuffles(sampler: Any, depth: int = 4) -> bool:
    if isinstance(sampler, data.DistributedSampler):
        return bool(sampler.shuffle)
    if isinstance(sampler, data.RandomSampler | data.SubsetRandomSampler) or getattr(sampler, "shuffle", 0) is True:
        return True
    inner = (getattr(sampler, name, None) for name in ("sampler", "batch_sampler"))
    return depth > 0 and any(_shuffles(item, depth - 1) for item in inner if item is not None)


def _next(original: Any, iterator: Any) -> Any:
    tap = iterator._index_sampler
    if not isinstance(tap, Tap):
        return original(iterator)
    try:
        item = original(iterator)
    except StopIteration:
        if tap.epoch and not tap.epoch.record.finished:
            passes.finish(tap.epoch, time.perf_counter())
            recorder.current().evaluated |= not tap.epoch.record.training
        raise
    epoch = tap.epoch
    assert epoch is not None
    if recorder.current().evaluated:  # so what other passes have delivered went into an evaluation
        for other in passes.under_way:
            if other is not epoch and not other.record.training:
                other.unused.clear()
    size = epoch.sizes.popleft() if epoch.sizes else 0
    batch = item if isinstance(item, Fetched) else Fetched(item, size)
    result, batch.data = batch.data, None
    epoch.iterator = epoch.iterator or weakref.ref(iterator)
    epoch.record.batches += 1
    epoch.samples += batch.samples
    epoch.delivered_at = time.perf_counter()
    epoch.unused.append(batch)
    if isinstance(item, Fetched):
        epoch.record.fingerprints.append(batch.fingerprints)
        if recorder.current().plan.observed.sample_copies:
            recorder.current().fact("exported")
            epoch.exported.append((batch.number, batch.samples))
        draws.batch_delivered(batch)
    return result


def is_fetching() -> bool:
    return fetching.active


def install() -> None:
    def make(original: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        original(loader, *args, **kwargs)
        identities.identify(loader)
        batch_size.enlarge(in_this_call=True)

    def index_sampler(loader: Any) -> Any:
        return Tap(loader) if loader._auto_collation else loader.sampler

    wrap(data.DataLoader, "__init__", make)
    data.DataLoader._index_sampler = property(index_sampler)
    wrap(dataloader._BaseDataLoaderIter, "__next__", _next)
    wrap(fetch._MapDatasetFetcher, "fetch", fetching.fetch)
    wrap(fetch._IterableDatasetFetcher, "fetch", fetching.fetch)
    recorder.current().before_end.append(passes.save_all)
