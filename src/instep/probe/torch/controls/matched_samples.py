"""Has a reference's loaders serve the samples that the candidate's ranks were served, step by step."""

from __future__ import annotations

import array
import contextlib
import itertools
import pickle
from collections.abc import Iterator
from typing import Any

from torch.utils import data

from instep.probe.session import Session
from instep.probe.torch.data import Exported, Loader, Order, length_of, plain
from instep.probe.torch.events import LengthAsked, PassBegins, StepEnded
from instep.records.reference import CandidateLoader, CandidatePass, redealt


class MatchedSamples:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._counterparts: dict[str, CandidateLoader | None] = {}  # by the key of the reference's loader
        self._lengths: dict[int, int] = {}  # of the reference's passes, by the id of the candidate's
        session.events.on(LengthAsked, self._tell_length)
        session.events.on(PassBegins, self._serve)
        session.events.on(StepEnded, self._check_first_step)

    def _tell_length(self, event: LengthAsked) -> None:
        loader = event.loader
        if not (passes := self._passes(loader)):
            return
        theirs = passes[min(event.ordinal, len(passes) - 1)]
        if theirs.training and theirs.length and not self._own_size(loader):
            event.length = -(-theirs.length // theirs.take) * theirs.give
        elif theirs.listed and not loader.is_stream:
            event.length = self._lengths[id(theirs)] = self._lengths.get(id(theirs)) or len(self._list(loader, theirs))

    def _serve(self, event: PassBegins) -> None:
        loader, passes = event.loader, self._passes(event.loader)
        if event.ordinal >= len(passes) or not passes[event.ordinal].listed:
            return
        if self._session.plan.controls.read_ahead and loader.listable_length is not None:
            is_plain = type(loader.sampler) is data.BatchSampler
            own = length_of(loader.sampler.sampler) if is_plain else sum(map(len, loader.sampler))
            event.epoch.record.whole_samples = own
        event.batches = self._list(loader, passes[event.ordinal])
        event.epoch.record.length = length_of(event.batches)
        if passes[event.ordinal].training and not self._session.recorder.steps:
            self._note_enlargement(loader, passes[event.ordinal])

    def _note_enlargement(self, loader: Loader, theirs: CandidatePass) -> None:
        first = next(self._regrouped(theirs, self._own_size(loader)), Order())
        factor = len(first) / loader.batch_size if loader.batch_size else len(first.shards)
        if factor > 1:
            self._session.facts.enlarged = factor

    def _check_first_step(self, event: StepEnded) -> None:
        """If the batch must be split another way, there is no use in going on."""
        step = event.record
        wanted = self._session.reference.first_step_samples if step.step == 0 and event.is_first_turn else None
        facts = self._session.facts
        may_be_told = facts.enlarged and (facts.given_option or self._session.reference.has_other_options)
        if wanted and step.samples and (abs(step.samples - wanted) >= 1 or may_be_told):
            facts.wrong_batch = True
            self._session.stop_at_budget()

    def _counterpart(self, loader: Loader) -> CandidateLoader | None:
        """The candidate's loader that this one stands for."""
        if loader.key not in self._counterparts:
            size, shuffles = loader.dataset_size, loader.shuffles

            def likeness(theirs: CandidateLoader) -> int:
                same_key, same_size, same_site = (
                    theirs.key == loader.key,
                    theirs.dataset_size == size,
                    theirs.site == loader.site,
                )
                return 8 * same_key + 4 * same_size + 2 * same_site + (theirs.shuffled == shuffles)

            free = [theirs for theirs in self._session.reference.loaders if theirs not in self._counterparts.values()]
            self._counterparts[loader.key] = max(filter(likeness, free), key=likeness, default=None)
        return self._counterparts[loader.key]

    def _passes(self, loader: Loader) -> list[CandidatePass]:
        theirs = self._counterpart(loader)
        return theirs.passes if theirs else []

    def _own_size(self, loader: Loader) -> int | None:
        """The reference's batch size, if its own arguments set one."""
        rule, size, theirs = self._session.reference.own_batch, loader.batch_size, self._counterpart(loader)
        return size if rule == "always" or (rule == "if-changed" and size != (theirs and theirs.batch_size)) else None

    def _list(self, loader: Loader, theirs: CandidatePass) -> Any:
        """The reference's batches for one of the candidate's passes."""
        exported, same_dataset = self._session.reference.exported, theirs.dataset_size == length_of(loader.dataset)
        if theirs.training:
            batches = self._regrouped(theirs, self._own_size(loader))
            if loader.is_stream and not exported:
                # A stream's indices only count its samples, and it ends where it ends.
                first = next(batches, Order([None]))
                return (Order(first) for _ in itertools.count())
            return list(batches if same_dataset or exported else itertools.islice(loader.sampler, theirs.length))
        if not same_dataset:
            return list(itertools.islice(loader.sampler, theirs.length if theirs.dropped else None))
        left_out = self._left_out(theirs)
        kept = [index for batch in loader.sampler for index in plain(batch) if index not in left_out]
        size = theirs.batch_size or loader.batch_size or 1
        return [kept[start : start + size] for start in range(0, len(kept), size)]

    def _regrouped(self, theirs: CandidatePass, own_size: int | None) -> Iterator[Order]:
        """The samples of one of the candidate's training epochs, in the batches of this rank of the reference."""
        rank, world = self._session.seat
        per_rank = [self._served(*place) for place in theirs.numbers]
        rounds = [[batch for batch in column if batch] for column in itertools.zip_longest(*per_rank)]
        take, give, deal = theirs.take, theirs.give * world, self._session.reference.deal
        if deal == "redealt":
            for batches in rounds:
                samples = [index for batch in batches for index in batch]
                yield Order(samples[place] for place in redealt(len(samples), rank, world))
            return
        if deal == "replayed" and take == give:
            for number, batches in enumerate(rounds):
                yield Order(batches[(theirs.first_step + number // theirs.batches_per_step) % len(batches)])
            return
        if own_size:
            stream = [index for batches in rounds for batch in batches for index in batch]
            for start in range(0, len(stream), own_size * world):
                yield Order(stream[start : start + own_size * world][rank::world])
            return
        for start in range(0, len(rounds), take):
            pool = [batch for batches in rounds[start : start + take] for batch in batches]
            if len(pool) % give:
                samples = [index for batch in pool for index in batch]
                pool = [samples[len(samples) * n // give : len(samples) * (n + 1) // give] for n in range(give)]
            merge = len(pool) // give
            for part in range(rank, give, world):
                merged = pool[part * merge : (part + 1) * merge]
                order = Order(index for batch in merged for index in batch)
                order.shards = tuple(map(len, merged))
                if order:
                    yield order

    def _left_out(self, theirs: CandidatePass) -> set[int]:
        """The samples that the candidate's shortened evaluation skipped on every rank."""
        left_out: set[int] = set()
        for rank, number in theirs.numbers:
            with contextlib.suppress(FileNotFoundError):
                left_out.update(array.array("q", self._read("order", rank, number)))
        for rank, number in theirs.numbers:
            if rank in theirs.ranks_kept:
                batches, _ = pickle.loads(self._read("served", rank, number))
                left_out.difference_update(index for batch in batches for index in batch)
        return left_out

    def _served(self, rank: int, number: int) -> list[list[Any]]:
        """A pass's batches: as indices, or as the keys of the samples' copies."""
        batches: list[list[Any]]
        batches, exported = pickle.loads(self._read("served", rank, number))
        source = self._session.reference.source
        return [[Exported(source, rank, batch, place) for place in range(size)] for batch, size in exported] or batches

    def _read(self, kind: str, rank: int, number: int) -> bytes:
        return self._session.reference.files.data(kind, rank, number).read_bytes()
