"""Follows every DataLoader: which batches it serves."""

from __future__ import annotations

import collections
import itertools
import time
import weakref
from collections.abc import Iterator
from typing import Any

from torch.utils import data
from torch.utils.data import dataloader

from instep.probe.events import KerasTakesOver
from instep.probe.hooks import expect, wrap
from instep.probe.session import Session
from instep.probe.torch import fingerprints
from instep.probe.torch.adapter.identities import Identities
from instep.probe.torch.adapter.passes import Passes
from instep.probe.torch.data import Epoch, Fetched, Loader, Order, length_of, plain
from instep.probe.torch.events import ENDED, Batch, LengthAsked, PassBegins, WholeBatch
from instep.records.trace import Pass

_MOST_FIRST_BATCHES = 64  # of a pass that are fingerprinted, where only the first steps are looked at


class _Tap:
    """Stands between a loader and its batch sampler."""

    def __init__(self, loaders: Loaders, loader: Loader) -> None:
        self._loaders, self._loader = loaders, loader
        self.epoch: Epoch | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader.sampler, name)

    def __len__(self) -> int:
        return self._loaders.length(self._loader)

    def __iter__(self) -> Iterator[list[Any]]:
        begun = self._loaders.begin(self._loader)
        self.epoch = begun.epoch
        yield from self._loaders.serve(begun)


class Loaders:
    def __init__(self, session: Session, passes: Passes) -> None:
        self._session, self._passes = session, passes
        self._identities = Identities()
        self._passes_made: collections.Counter[str] = collections.Counter()
        self._batch_numbers = itertools.count()
        self._follows_whole_batches = session.plan.observed.samples
        self._whole_passes = itertools.count()
        wrap(data.DataLoader, "__init__", self._make)
        wrap(dataloader._BaseDataLoaderIter, "__next__", self._next)
        if untapped := expect(data.DataLoader, "_index_sampler"):
            data.DataLoader._index_sampler = property(self._tap)
            session.events.on(KerasTakesOver, lambda _: setattr(data.DataLoader, "_index_sampler", untapped))
        session.events.on(KerasTakesOver, lambda _: setattr(self, "_follows_whole_batches", False))

    def _make(self, original: Any, loader: Any, /, *args: Any, **kwargs: Any) -> None:
        original(loader, *args, **kwargs)
        self._session.recorder.called("makes-the-loader", self._identities.identify(loader)[0])

    def _tap(self, loader: Any) -> Any:
        if not loader._auto_collation:
            return loader.sampler
        return _Tap(self, Loader(loader, loader.batch_sampler, *self._identities.identify(loader)))

    def length(self, loader: Loader) -> int:
        running = any(epoch.record.loader == loader.key and epoch.is_live for epoch in self._passes.under_way)
        asked = self._session.events.send(LengthAsked(loader, self._passes_made[loader.key] - running))
        return len(loader.sampler) if asked.length is None else asked.length

    def begin(self, loader: Loader) -> PassBegins:
        ordinal = self._passes_made[loader.key]
        self._passes_made[loader.key] += 1
        record = Pass(self._passes.next_number(), loader.key, loader.site, loader.dataset_size)
        record.batch_size, record.shuffled = loader.batch_size, loader.shuffles
        record.first_step, record.length = self._session.recorder.steps, length_of(loader.sampler)
        self._passes.under_way.append(epoch := Epoch(record))
        return self._session.events.send(PassBegins(loader, epoch, ordinal))

    def serve(self, begun: PassBegins) -> Iterator[list[Any]]:
        session, epoch, record = self._session, begun.epoch, begun.epoch.record
        every_step = session.plan.follows_every_step
        for batch in begun.loader.sampler if begun.batches is None else begun.batches:
            epoch.sizes.append(len(batch))
            if every_step or (session.is_fingerprinting() and record.batches < _MOST_FIRST_BATCHES):
                batch = batch if isinstance(batch, Order) else Order(plain(batch))
                batch.rank, batch.number, batch.epoch = session.recorder.rank, next(self._batch_numbers), begun.ordinal
            elif isinstance(batch, Order):
                batch = list(batch)
            if not session.plan.is_reference and record.whole_samples is None:
                epoch.served.append(list(batch))
            yield batch

    def _next(self, original: Any, iterator: Any) -> Any:
        tap = iterator._index_sampler
        if not isinstance(tap, _Tap):
            if self._follows_whole_batches and not iterator._auto_collation and data.get_worker_info() is None:
                return self._next_whole(original, iterator)
            return original(iterator)
        try:
            item = original(iterator)
        except StopIteration:
            self._end(tap.epoch)
            raise
        assert tap.epoch is not None
        return self._deliver(tap.epoch, iterator, item)

    def _next_whole(self, original: Any, iterator: Any) -> Any:
        """From a data set that makes its batches itself. A batch's rows are taken for its samples."""
        begun = vars(iterator).get("instep_pass")
        if not begun or (begun[0].record.batches and not iterator._num_yielded):  # persistent workers reuse an iterator
            key = f"whole-{type(iterator._dataset).__name__}"
            record = Pass(self._passes.next_number(), key, first_step=self._session.recorder.steps, whole_batches=True)
            iterator.instep_pass = Epoch(record), next(self._whole_passes)
            self._passes.under_way.append(iterator.instep_pass[0])
        epoch, ordinal = iterator.instep_pass
        try:
            own = original(iterator)
        except StopIteration:
            own = ENDED
        epoch.record.batch_size = epoch.record.batch_size or len(fingerprints.of_rows(own).marks)
        if (served := self._session.events.send(WholeBatch(epoch, ordinal, own)).data) is ENDED:
            self._end(epoch)
            raise StopIteration
        marks, content = fingerprints.of_rows(served)
        return self._deliver(epoch, iterator, Fetched(served, len(marks), 0, marks, content)) if marks else served

    def _end(self, epoch: Epoch | None) -> None:
        if epoch and not epoch.record.finished:
            self._passes.finish(epoch, time.perf_counter())
            self._session.recorder.evaluated |= not epoch.record.training

    def _deliver(self, epoch: Epoch, iterator: Any, item: Any) -> Any:
        if self._session.recorder.evaluated:  # so what other passes have delivered went into an evaluation
            for other in self._passes.under_way:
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
            self._session.events.send(Batch(epoch, batch, result))
        return result
