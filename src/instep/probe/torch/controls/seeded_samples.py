"""Makes what a loader draws depend on the samples alone, whichever rank or worker reads them."""

from __future__ import annotations

import zlib
from typing import Any

from instep.probe.session import Session
from instep.probe.torch import generators
from instep.probe.torch.controls import collation
from instep.probe.torch.events import Collated, SamplesRead


def install(session: Session) -> None:
    session.events.on(SamplesRead, _read_again)
    session.events.on(Collated, _collate_again)


def _read_again(event: SamplesRead) -> None:
    def seeded(index: Any) -> Any:
        with generators.borrowed():
            generators.seed(zlib.crc32(f"{event.order.epoch} {index!r}".encode()))
            return event.read([index])[0]

    if event.drew and event.order[0] is not None:  # a stream can't be read twice
        event.samples = [seeded(index) for index in event.order]


def _collate_again(event: Collated) -> None:
    batch = event.batch
    if not batch.random_collation:
        return
    parts = collation.seeded(event.collate, event.samples, batch.fingerprints, event.order.shards)
    if (joined := collation.concatenated(parts)) is None:
        collation.paste(parts, batch.data)
    else:
        batch.data, batch.random_collation = joined, False
