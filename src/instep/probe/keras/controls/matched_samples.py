"""Has a reference train on copies of the candidate's samples, joined or dealt another way."""

from __future__ import annotations

from typing import Any

import numpy as np

from instep.probe.keras.adapter.fit import Fit
from instep.probe.keras.backends import batched_tensors
from instep.probe.keras.events import BatchRead
from instep.probe.keras.patches import module, wrap
from instep.probe.keras.samples import Batch, copy_of, has_rows, joined, load_copies
from instep.probe.session import Session
from instep.records.facts import Applied


class CopiedSamples:
    """The reference may have read others: it may shuffle or augment them otherwise."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._same_batch_size: bool | None = None  # otherwise the script would divide its loss by the wrong number
        session.events.on(BatchRead, self._serve)

    def _serve(self, event: BatchRead) -> None:
        plan, own = self._session.reference, event.own
        if plan.other_script:
            return
        paths = [copy_of("trained", own.call, plan.files, rank) for rank in range(plan.ranks)]
        shards = load_copies(paths, own)
        if shards and (whole := joined(shards)):
            if plan.deal == "redealt":
                counts = [len(shard[0]) if has_rows(shard) else 0 for shard in shards]
                self._serve_redealt(event, whole, counts)
            elif event.replica.recorder.world == 1:
                self._serve_joined(event, whole)
        elif plan.evaluated_rank is not None:
            shards = load_copies([copy_of("evaluated", own.call, plan.files, plan.evaluated_rank)], own)
            if shards and event.fits(shard := Batch.of(shards[0])):
                event.served = shard

    def _serve_joined(self, event: BatchRead, whole: Batch) -> None:
        if self._same_batch_size is None:
            self._same_batch_size = whole.rows == event.own.rows
        if self._same_batch_size and event.fits(whole):
            event.served = whole
            if sorted(whole.marks) != sorted(event.own.marks):
                self._session.applied(Applied.COPIED_SAMPLES)

    def _serve_redealt(self, event: BatchRead, whole: Batch, counts: list[int]) -> None:
        """Each replica gets as many samples as it had, and some of each other replica's."""
        rank, world = event.replica.recorder.rank, len(counts)
        order = np.concatenate([np.arange(first, whole.rows, world) for first in range(world)])
        rows = order[sum(counts[:rank]) : sum(counts[: rank + 1])]
        share = Batch.of([array[rows] if len(array) == whole.rows else array for array in whole.arrays])
        if event.fits(share):
            event.served = share


def join_batches(session: Session, fit: Fit) -> None:
    """Keras on torch deals whole batches to the ranks, so a reference joins as many as make up the candidate's step."""

    def take(original: Any, epochs: Any) -> Any:
        begin, *end, batches = original(epochs)  # older versions give no end
        plan = session.reference
        if not (plan.inputs and plan.inputs[0] and fit.is_training) or plan.own_batch == "always":
            return begin, *end, batches
        if not hasattr(epochs, "joined"):
            wanted, rows = sum(map(len, plan.inputs[0][0])), len(batched_tensors(batches[0])[0])
            epochs.joined = plan.ranks if wanted == rows * plan.ranks else 1
            session.facts.enlarged = epochs.joined if epochs.joined > 1 else session.facts.enlarged
        for _ in range(epochs.joined - 1):
            try:
                if epochs.steps_per_epoch:
                    batches += [next(epochs._current_iterator) for _ in range(epochs.steps_per_execution)]
                    epochs._steps_seen += epochs.steps_per_execution
                else:
                    batches += original(epochs)[-1]
            except StopIteration:
                epochs._epoch_iterator = iter(())
                break
        join, cat, count = module("keras").tree.map_structure, module("torch").cat, epochs.joined
        groups = [batches[first : first + count] for first in range(0, len(batches), count)]
        batches = [join(lambda *parts: None if parts[0] is None else cat(parts), *group) for group in groups]
        begin = begin if epochs.steps_per_epoch else begin // count
        return begin, *[begin + len(batches) - 1] * len(end), batches

    wrap(module("keras.src.backend.torch.trainer").TorchEpochIterator, "__next__", take)
