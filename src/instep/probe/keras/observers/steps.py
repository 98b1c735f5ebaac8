"""Records each step's loss and samples, and keeps for the reference what it needs of them."""

from __future__ import annotations

import pickle

from instep.probe.keras import sketches
from instep.probe.keras.events import Backward, BatchSizeNamed, Draw
from instep.probe.keras.samples import Batch, copy_of
from instep.probe.session import Session

_ALWAYS_KEPT_BYTES = 2_000_000  # a larger batch is copied only once the reference has turned out to need it


def install(session: Session) -> None:
    plan = session.plan

    def batch_size_named(event: BatchSizeNamed) -> None:
        session.facts.batch_sizes += (int(event.size) * event.replicas,)

    def draw(event: Draw) -> None:
        if not event.is_matched:
            session.unmatched(f"TensorFlow's {event.operation}")

    def backward(event: Backward) -> None:
        step = event.replica.recorder.step
        if event.loss is not None:
            step.loss = (step.loss or 0.0) + event.loss * event.factor
        if event.gradients:
            step.parts.append(sketches.whole_model(event.gradients, event.factor))
        if event.read and (served := event.served):
            step.samples += served.rows
            if event.replica.is_watched:
                step.fetched += served.marks
                step.inputs.append(served.marks)
                step.content += served.content
            if plan.observed.samples and not plan.is_reference:
                keep(event.read, event.replica.recorder.rank)

    def keep(batch: Batch, rank: int) -> None:
        if plan.observed.sample_copies or sum(array.nbytes for array in batch.arrays) < _ALWAYS_KEPT_BYTES:
            copy_of(batch.call, session.files, rank).write_bytes(pickle.dumps(list(batch.arrays)))

    session.events.on(BatchSizeNamed, batch_size_named)
    session.events.on(Draw, draw)
    session.events.on(Backward, backward)
