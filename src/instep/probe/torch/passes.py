"""The passes over loaders that are under way, and which of their batches each backward pass has used."""

from __future__ import annotations

import collections
import pickle
import time
from dataclasses import dataclass, field
from typing import Any

from instep.probe import recorder
from instep.probe.torch.fetching import Fetched
from instep.records.trace import Pass

under_way: list[Epoch] = []
_trained: collections.Counter[str] = collections.Counter()
_opening: list[tuple[Epoch, Fetched, int]] = []  # the first batch of an epoch, while it is the latest, and its size


@dataclass(eq=False)
class Epoch:
    """A pass while it runs."""

    record: Pass
    iterator: Any = None  # a weak reference
    served: list[list[Any]] = field(default_factory=list)
    exported: list[tuple[int, int]] = field(default_factory=list)
    sizes: collections.deque[int] = field(default_factory=collections.deque)  # ordered and not yet delivered
    unused: collections.deque[Fetched] = field(default_factory=collections.deque)
    began: float = field(default_factory=time.perf_counter)
    delivered_at: float = 0.0
    samples: int = 0

    def save(self) -> None:
        this = recorder.current()
        if not self.record.finished and self.record.batches == self.record.length:
            finish(self, self.delivered_at)  # Lightning counts the batches, and never asks for one too many
        if this.header and not this.plan.is_reference:
            path = this.files.data("served", this.rank, self.record.number)
            path.write_bytes(pickle.dumps((self.served, self.exported), protocol=4))
        this.write(self.record)


def is_live(epoch: Epoch) -> bool:
    return not epoch.record.finished and (epoch.iterator is None or epoch.iterator() is not None)


def finish(epoch: Epoch, when: float) -> None:
    this = recorder.current()
    epoch.record.finished = True
    if not epoch.record.training and epoch.samples:
        this.fact("inference", [*this.facts.get("inference", [])[-63:], [epoch.samples, when - epoch.began]])


def consume(model_rows: int | None) -> list[Fetched]:
    """At a backward pass: the batches that it used, one per loader, however far the script has read ahead."""
    waiting = [epoch for epoch in under_way if epoch.unused]
    latest = max(waiting, key=lambda epoch: epoch.delivered_at, default=None)
    # An evaluation's batches are unused too, but its pass is over, or it has delivered many at once.
    used = [e for e in waiting if e.record.training or (is_live(e) and (len(e.unused) <= 2 or e is latest))]
    if not used and latest and not set(_trained) - {latest.record.loader}:
        used = [latest]  # a short epoch that was read to its end before its first step
    if used:
        _opening[:] = [(e, e.unused[0], e.unused[0].samples) for e in used[:1] if not e.record.training]
    for epoch in used:
        if not epoch.record.training:
            _begin_training(epoch, model_rows)
    batches = [_as_seen(epoch, epoch.unused.popleft()) for epoch in used]
    for epoch in [epoch for epoch in under_way if not is_live(epoch) and not (epoch in used and epoch.unused)]:
        under_way.remove(epoch)
        epoch.save()
    return batches


def _begin_training(epoch: Epoch, model_rows: int | None) -> None:
    this = recorder.current()
    epoch.record.training, epoch.record.model_rows, epoch.record.first_step = True, model_rows, this.steps
    _trained[epoch.record.loader] += 1
    if len({other.record.loader for other in under_way if other.record.training and is_live(other)}) <= 1:
        this.epoch = sum(_trained.values()) - 1
    if this.plan.controls.pinned_weights:
        this.write(epoch.record)  # in case the rank hangs before the pass is over


def _as_seen(epoch: Epoch, batch: Fetched) -> Fetched:
    """Where every rank loads the global batch and keeps a slice, the slice is what counts."""
    header, record = recorder.current().header, epoch.record
    world = header.world if header else 1
    seen, loaded = record.model_rows or 0, record.batch_size or 0
    if 0 < seen < loaded and abs(seen * world - loaded) < world:
        batch.samples = -(-batch.samples // world)
    return batch


def consume_more(model_rows: int) -> int:
    """At a further backward pass on other rows of the same batch, which was thus split up and not sliced by rank.

    Returns the samples that `consume` left uncounted for that.
    """
    if not _opening:
        return 0
    epoch, batch, size = _opening[0]
    epoch.record.model_rows = (epoch.record.model_rows or 0) + model_rows
    counted, batch.samples = batch.samples, size
    return _as_seen(epoch, batch).samples - counted


def in_use() -> bool:
    return bool(_trained)


def save_all() -> None:
    for epoch in under_way:
        epoch.save()
