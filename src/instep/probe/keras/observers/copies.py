"""Keeps the candidate's batches for the reference, and for a replay the draws that no seed can repeat."""

from __future__ import annotations

import pickle
from typing import Any

from instep.probe.keras.adapter.replicas import Replica, Replicas
from instep.probe.keras.events import Backward, BatchEvaluated, Draw
from instep.probe.keras.patches import call_back, local_replica
from instep.probe.keras.samples import Batch, Copy, copy_of, copy_of_draw
from instep.probe.session import Session

_ALWAYS_KEPT_BYTES = 2_000_000  # a larger batch is copied only once the reference has turned out to need it


def install(session: Session, replicas: Replicas) -> None:
    observed = session.plan.observed

    def keep(kind: Copy, batch: Batch, number: int, replica: Replica) -> None:
        if observed.tape or observed.sample_copies or sum(array.nbytes for array in batch.arrays) < _ALWAYS_KEPT_BYTES:
            path = copy_of(kind, (batch.call[0], number), session.files, replica.recorder.rank)
            path.write_bytes(pickle.dumps(list(batch.arrays)))

    def trained(event: Backward) -> None:
        if event.read and observed.tape:
            keep("replayed", event.read, event.replica.trained - 1, event.replica)
        elif event.read:
            keep("trained", event.read, event.read.call[1], event.replica)

    def evaluated(event: BatchEvaluated) -> None:
        if not event.replica.recorder.rank:
            keep("evaluated", event.batch, event.batch.call[1], event.replica)

    def drawn(event: Draw) -> None:
        replica = replicas.local()[local_replica()]

        def write(value: Any) -> None:
            copy_of_draw(replica.draws(), session.files, replica.recorder.rank).write_bytes(pickle.dumps(value))

        if not event.is_matched:
            call_back(write, [event.value])

    session.events.on(Backward, trained)
    if observed.tape:
        session.events.on(Draw, drawn)
    if session.plan.controls.shaken_evaluation:  # a reference may follow that evaluates rank 0's shard alone
        session.events.on(BatchEvaluated, evaluated)
