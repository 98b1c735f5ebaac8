"""Has one replica compute what one of the candidate's did, another in each step, and says how alike that was.

Where the script takes the whole global batch, that replica's batch stands in for every replica's. The script then
has the batch size that it divides by, and a sum or a mean of it comes out as on the replicas.
"""

from __future__ import annotations

import pickle
from typing import Any

import numpy as np

from instep.probe.keras.adapter.replicas import Replicas
from instep.probe.keras.events import Backward, BatchRead, Draw, Updated
from instep.probe.keras.patches import call_back
from instep.probe.keras.samples import copy_of, copy_of_draw, joined, load_copies
from instep.probe.session import Session
from instep.records.trace import Likeness


class Replay:
    def __init__(self, session: Session, replicas: Replicas) -> None:
        self._session, self._replicas = session, replicas
        self._rank, self._times = 0, 1  # whose batch the latest was, and how often it was repeated
        self._likeness: Likeness = "unlike"  # of that batch
        self._copied_draws: set[str] = set()
        self._has_own_state = False
        on = session.events.on
        on(BatchRead, self._serve)
        on(Draw, self._draw)
        on(Backward, self._backward)
        on(Updated, self._updated)

    def _serve(self, event: BatchRead) -> None:
        self._likeness = "unlike"
        plan, own, replica = self._session.reference, event.own, event.replica
        if (passes := replica.backwards + replica.recorder.step.backwards) >= len(plan.tapes):
            return
        self._rank = plan.tapes[passes][0]
        path = copy_of("replayed", (own.call[0], replica.trained), plan.files, self._rank)
        if not (shards := load_copies([path], own)):
            return
        self._times, rest = divmod(own.rows, len(shards[0][0]))
        theirs = joined(shards * self._times) if self._times in (1, plan.ranks) and not rest else None
        if not (theirs and event.fits(theirs)):
            return
        event.served = theirs
        if own.is_whole and self._times > 1:
            self._likeness = "repeated"
        elif own.is_whole:  # dividing by a power of two rounds nothing
            self._likeness = "scaled" if plan.ranks & (plan.ranks - 1) else "exact"

    def _draw(self, event: Draw) -> None:
        """Those that are seeded by sample are the same already."""
        if event.numpy_method is None:
            self._copied_draws.add(event.operation)
            event.value = call_back(lambda own: [self._ranks_draw(own)], [event.value], [event.value])[0]

    def _ranks_draw(self, own: Any) -> Any:
        path = copy_of_draw(self._replicas.local()[0].draws(), self._session.reference.files, self._rank)
        if path.exists() and (theirs := np.asarray(pickle.loads(path.read_bytes()))).ndim == np.ndim(own):
            times = [1 if size == wanted else self._times for size, wanted in zip(theirs.shape, own.shape, strict=True)]
            if (repeated := np.tile(theirs, times)).shape == own.shape and repeated.dtype == own.dtype:
                return repeated
        self._likeness = "unlike"
        return own

    def _backward(self, event: Backward) -> None:
        step = event.replica.recorder.step
        if self._has_own_state or set(self._session.facts.unmatched_draws) - self._copied_draws:
            step.likeness = "unlike"
        elif step.likeness != "unlike":
            step.likeness = self._likeness

    def _updated(self, event: Updated) -> None:
        """Running state follows from one replica's batches here, and may follow from all of them in the candidate."""
        facts, first = self._session.facts, event.update.replica.first_buffers
        statistics = {*facts.batchnorm_buffers, *facts.synchronized_buffers}  # which training doesn't read
        for name in event.buffers.keys() & first.keys() - statistics:
            self._has_own_state |= not np.array_equal(event.buffers[name], first[name])
