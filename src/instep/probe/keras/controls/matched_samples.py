"""Has a reference train on the candidate's samples: copies of them on TensorFlow, and joined batches on torch."""

from __future__ import annotations

import pickle
from typing import Any

import numpy as np

from instep.probe.keras.adapter.fit import Fit
from instep.probe.keras.backends import batched_tensors
from instep.probe.keras.events import BatchRead
from instep.probe.keras.patches import module, wrap
from instep.probe.keras.samples import Batch, copy_of
from instep.probe.session import Session
from instep.records.facts import Applied


class CopiedSamples:
    """The reference may have read others: it may shuffle or augment them otherwise."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._same_batch_size: bool | None = None  # otherwise the script would divide its loss by the wrong number
        session.events.on(BatchRead, self._serve)

    def _serve(self, event: BatchRead) -> None:
        if (theirs := self._candidates(event.own)) is None:
            return
        if self._same_batch_size is None:
            self._same_batch_size = theirs.rows == event.own.rows
        if self._same_batch_size and event.fits(theirs):
            event.served = theirs
            if sorted(theirs.marks) != sorted(event.own.marks):
                self._session.applied(Applied.COPIED_SAMPLES)

    def _candidates(self, own: Batch) -> Batch | None:
        """What the candidate's replicas trained on in the same call, joined, if it can stand in for that batch."""
        plan = self._session.reference
        paths = [copy_of(own.call, plan.files, rank) for rank in range(plan.ranks)]
        if plan.other_script or not own.arrays or not all(path.exists() for path in paths):
            return None
        shards = [pickle.loads(path.read_bytes()) for path in paths]
        shards = [shard for shard in shards if shard and len(shard[0])]  # an empty batch may have any shape
        kinds = [[(array.dtype, array.ndim) for array in arrays] for arrays in (own.arrays, *shards)]
        if not shards or any(kind != kinds[0] for kind in kinds):
            return None
        try:
            joined = [
                np.concatenate(parts) if len(array) == own.rows else array
                for array, *parts in zip(own.arrays, *shards, strict=True)
            ]
        except ValueError:  # padded to other lengths
            return None
        return Batch.of(joined)


def join_batches(session: Session, fit: Fit) -> None:
    """Keras on torch deals whole batches to the ranks, so a reference joins as many as make up the candidate's step."""

    def joined(original: Any, epochs: Any) -> Any:
        begin, end, batches = original(epochs)
        plan = session.reference
        if not (plan.inputs and plan.inputs[0] and fit.is_training) or plan.own_batch == "always":
            return begin, end, batches
        if not hasattr(epochs, "joined"):
            wanted, rows = sum(map(len, plan.inputs[0][0])), len(batched_tensors(batches[0])[0])
            epochs.joined = plan.ranks if wanted == rows * plan.ranks else 1
        for _ in range(epochs.joined - 1):
            try:
                if epochs.steps_per_epoch:
                    batches += [next(epochs._current_iterator) for _ in range(epochs.steps_per_execution)]
                    epochs._steps_seen += epochs.steps_per_execution
                else:
                    batches += original(epochs)[2]
            except StopIteration:
                epochs._epoch_iterator = iter(())
                break
        join, cat, count = module("keras").tree.map_structure, module("torch").cat, epochs.joined
        groups = [batches[first : first + count] for first in range(0, len(batches), count)]
        batches = [join(lambda *parts: None if parts[0] is None else cat(parts), *group) for group in groups]
        begin = begin if epochs.steps_per_epoch else begin // count
        return begin, begin + len(batches) - 1, batches

    wrap(module("keras.src.backend.torch.trainer").TorchEpochIterator, "__next__", joined)
