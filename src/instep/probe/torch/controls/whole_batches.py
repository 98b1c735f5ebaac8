"""Serves a reference copies of the candidate's batches, where the data set makes its batches itself."""

from __future__ import annotations

import pickle

from instep.probe.session import Session
from instep.probe.torch import fingerprints
from instep.probe.torch.controls import collation
from instep.probe.torch.events import ENDED, WholeBatch


def install(session: Session) -> None:
    def serve(event: WholeBatch) -> None:
        plan, record = session.reference, event.epoch.record
        if event.ordinal >= len(plan.whole_batches) or not (theirs := plan.whole_batches[event.ordinal]).batches:
            return
        number, rank = divmod(record.batches, plan.ranks) if plan.in_turn else (record.batches, None)
        if number >= theirs.batches:
            event.data = ENDED if theirs.finished else event.data
            return
        if rank is None and plan.deal == "replayed":
            rank = (theirs.first_step + number // theirs.batches_per_step) % plan.ranks
        ranks = plan.readers if rank is None else [plan.readers[rank]]
        paths = (plan.files.data(f"batch-{theirs.number}", one, number) for one in ranks)
        if (joined := collation.concatenated([pickle.loads(path.read_bytes()) for path in paths])) is not None:
            event.data, rows = joined, len(fingerprints.of_rows(joined).marks)
            if record.batch_size and rows > record.batch_size and not session.recorder.steps:
                session.facts.enlarged = rows / record.batch_size

    session.events.on(WholeBatch, serve)
