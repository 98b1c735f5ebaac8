"""Reads one batch, in the main process or a loader's worker, and fingerprints its samples on the way."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from torch.utils.data._utils import fetch

from instep.probe.hooks import wrap
from instep.probe.session import Session
from instep.probe.torch import fingerprints, generators
from instep.probe.torch.data import Exported, Fetched, Order
from instep.probe.torch.events import Collated, SamplesRead


class Fetching:
    def __init__(self, session: Session) -> None:
        self._send = session.events.send
        self.active = False  # what a data set draws or calls is no part of the step
        wrap(fetch._MapDatasetFetcher, "fetch", self._fetch)
        wrap(fetch._IterableDatasetFetcher, "fetch", self._fetch)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        outer, self.active = self.active, True
        try:
            yield
        finally:
            self.active = outer

    def _fetch(self, original: Any, fetcher: Any, order: Any) -> Any:
        if not isinstance(order, Order):
            return original(fetcher, order)
        collate, fetcher.collate_fn = fetcher.collate_fn, lambda samples: samples
        try:
            with self.reading():
                return self._read_and_collate(order, functools.partial(original, fetcher), collate)
        finally:
            fetcher.collate_fn = collate

    def _read_and_collate(self, order: Order, read: Any, collate: Any) -> Fetched:
        before = generators.marks()
        samples = [key.load() for key in order] if isinstance(order[0], Exported) else read(list(order))
        after = generators.marks()
        randomness = generators.drawn_between(before, after)
        samples = self._send(SamplesRead(order, randomness is not None, read, samples)).samples
        if not isinstance(samples, list):  # a data set that reads and collates whole batches
            return Fetched(collate(samples), len(order), order.number)
        marks = [fingerprints.of(sample) for sample in samples]
        batch = Fetched(collate(samples), len(samples), order.number, marks, randomness=randomness)
        batch.random_collation = generators.drawn_between(after, generators.marks()) is not None
        self._send(Collated(order, samples, collate, batch))
        batch.content = fingerprints.content(batch.data)
        return batch
