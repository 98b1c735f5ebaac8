"""The passes over loaders that are under way, and which of their batches each backward pass has used."""

from __future__ import annotations

import collections
import itertools

from instep.probe.session import Session
from instep.probe.torch.data import Epoch, Fetched
from instep.probe.torch.events import PassFinished, PassLeft, PassTrains


class Passes:
    def __init__(self, session: Session) -> None:
        self._recorder, self._send = session.recorder, session.events.send
        self.under_way: list[Epoch] = []
        self.next_number = itertools.count().__next__
        self._trained: collections.Counter[str] = collections.Counter()  # epochs, by loader
        self._opening: tuple[Epoch, Fetched, int] | None = (
            None  # an epoch's first batch while it is the latest; its size
        )
        session.before_end.append(self._leave_all)

    def in_use(self) -> bool:
        return bool(self._trained)

    def finish(self, epoch: Epoch, when: float) -> None:
        epoch.record.finished = True
        self._send(PassFinished(epoch, when - epoch.began))

    def evaluate(self) -> None:
        """At a model's call without gradients."""
        latest = max(self.under_way, key=lambda epoch: epoch.delivered_at, default=None)
        if latest and latest.is_live:
            latest.is_evaluated = True

    def consume(self, model_rows: int | None) -> list[Fetched]:
        """At a backward pass: the batches that it used, one per loader, however far the script has read ahead."""
        waiting = [epoch for epoch in self.under_way if epoch.unused]
        latest = max(waiting, key=lambda epoch: epoch.delivered_at, default=None)
        # An evaluation's batches are unused too, but its pass is over, or it has delivered many at once.
        used = [e for e in waiting if e.record.training or (e.is_live and (len(e.unused) <= 2 or e is latest))]
        if not used and latest and not latest.is_evaluated and not set(self._trained) - {latest.record.loader}:
            used = [latest]  # a short epoch that was read to its end before its first step
        if used:
            first = used[0]
            self._opening = None if first.record.training else (first, first.unused[0], first.unused[0].samples)
        for epoch in used:
            if not epoch.record.training:
                self._begin_training(epoch, model_rows)
        batches = [self._as_seen(epoch, epoch.unused.popleft()) for epoch in used]
        for epoch in [epoch for epoch in self.under_way if not epoch.is_live and not (epoch in used and epoch.unused)]:
            self.under_way.remove(epoch)
            self._leave(epoch)
        return batches

    def consume_more(self, model_rows: int) -> int:
        """At a further backward pass on other rows of the same batch, which was thus split up and not sliced by rank.

        Returns the samples that `consume` left uncounted for that.
        """
        if self._opening is None:
            return 0
        epoch, batch, size = self._opening
        epoch.record.model_rows = (epoch.record.model_rows or 0) + model_rows
        counted, batch.samples = batch.samples, size
        return self._as_seen(epoch, batch).samples - counted

    def _begin_training(self, epoch: Epoch, model_rows: int | None) -> None:
        record = epoch.record
        record.training, record.model_rows, record.first_step = True, model_rows, self._recorder.steps
        self._trained[record.loader] += 1
        if len({other.record.loader for other in self.under_way if other.record.training and other.is_live}) <= 1:
            self._recorder.epoch = sum(self._trained.values()) - 1
        self._send(PassTrains(epoch))

    def _as_seen(self, epoch: Epoch, batch: Fetched) -> Fetched:
        """Where every rank loads the global batch and keeps a slice, the slice is what counts."""
        world, seen, loaded = self._recorder.world, epoch.record.model_rows or 0, epoch.record.batch_size or 0
        if 0 < seen < loaded and abs(seen * world - loaded) < world:
            batch.samples = -(-batch.samples // world)
        return batch

    def _leave(self, epoch: Epoch) -> None:
        if not epoch.record.finished and epoch.record.batches == epoch.record.length:
            self.finish(epoch, epoch.delivered_at)  # Lightning counts the batches, and never asks for one too many
        self._send(PassLeft(epoch))

    def _leave_all(self) -> None:
        for epoch in self.under_way:
            self._leave(epoch)
