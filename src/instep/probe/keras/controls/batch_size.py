"""Has a reference's input serve the candidate's global batch, where the script asks for one replica's share of it.

The script is not told: its variables stay as they are, and `facts.enlarged` says so.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from instep.probe.keras.events import BatchSizeNamed, InputGiven, StepWritten
from instep.probe.keras.patches import module
from instep.probe.session import Session


class GlobalBatches:
    def __init__(self, session: Session) -> None:
        self._session = session
        session.events.on(BatchSizeNamed, self._enlarge)
        session.events.on(InputGiven, self._join)
        session.events.on(StepWritten, self._check_first_step)

    def _enlarge(self, event: BatchSizeNamed) -> None:
        """The pipeline itself makes the larger batches, so its padding, static shapes and length follow."""
        plan = self._session.reference
        if plan.own_batch == "always" or event.place >= len(plan.batch_sizes):
            return
        theirs, own = plan.batch_sizes[event.place], event.size * event.replicas
        if theirs != own and theirs * self._session.recorder.world == own * plan.ranks:
            self._session.facts.enlarged, event.size = theirs / own, theirs // event.replicas

    def _join(self, event: InputGiven) -> None:
        """A PyDataset or a generator names no size, so its batches are joined."""
        plan, facts = self._session.reference, self._session.facts
        if plan.own_batch == "always" or event.place >= len(plan.lengths):
            return
        (steps, batches), factor = plan.lengths[event.place], facts.enlarged
        if event.indexed or (isinstance(event.data, Iterator) and not _is_of_tensorflow(event.data)):
            factor = plan.merged if plan.merged > 1 and self._join_batches(event, batches) else 0
        facts.enlarged = facts.enlarged or factor
        if event.steps and _is_rounded_from(steps, event.steps, factor):  # the script counts its samples in batches
            event.steps = steps

    def _join_batches(self, event: InputGiven, batches: int) -> bool:
        count = self._session.reference.merged
        if event.indexed:
            # The length comes first, as reading a batch may change the data set's state.
            if not (_is_rounded_from(batches, event.batches or 0, count) and self._is_a_share(event.data[0], event)):
                return False
            event.data = _joined_items(event.indexed, event.data, event.batches or 0, batches, count)
            return True
        first = list(itertools.islice(event.data, 1))
        is_short = bool(first) and self._is_a_share(first[0], event)
        event.data = _joined_stream(itertools.chain(first, event.data), count if is_short else 1)
        return is_short

    def _is_a_share(self, batch: Any, event: InputGiven) -> bool:
        """Whether the batch is smaller than the candidate's global one by the ratio of the ranks."""
        plan, kind = self._session.reference, "training" if event.training else "evaluation"
        shapes = (np.shape(leaf) for leaf in module("tensorflow").nest.flatten(batch))
        rows = next((shape[0] for shape in shapes if len(shape)), 0)
        return any(rows * plan.merged == (one.batch_size or 0) * plan.ranks for one in plan.loaders if one.key == kind)

    def _check_first_step(self, event: StepWritten) -> None:
        """While one of the script's own options may yet give the global batch, there is no use in going on."""
        plan, facts, step = self._session.reference, self._session.facts, event.record
        wanted = plan.first_step_samples if facts.given_option or plan.has_other_options else None
        if wanted and step.step == 0 and step.samples and (facts.enlarged or abs(step.samples - wanted) >= 1):
            facts.wrong_batch = True
            event.replica.stop()


def _is_of_tensorflow(data: Any) -> bool:
    return type(data).__module__.startswith("tensorflow.")


def _is_rounded_from(theirs: int, own: int, factor: float) -> bool:
    return factor > 1 and theirs > 0 and abs(own / factor - theirs) < 1


def _concatenated(batches: list[Any]) -> Any:
    def join(*parts: Any) -> Any:
        return np.concatenate(parts) if len(np.shape(parts[0])) else parts[0]

    return module("tensorflow").nest.map_structure(join, *batches) if len(batches) > 1 else batches[0]


def _joined_stream(batches: Iterator[Any], count: int) -> Iterator[Any]:
    while group := list(itertools.islice(batches, count)):
        yield _concatenated(group)


def _joined_items(base: type, data: Any, own: int, length: int, count: int) -> Any:
    class Joined(base):  # type: ignore[misc]
        def __len__(self) -> int:
            return length

        def __getitem__(self, index: int) -> Any:
            return _concatenated([data[place] for place in range(index * count, min(own, (index + 1) * count))])

    joined = Joined()
    for hook in ("on_epoch_begin", "on_epoch_end"):
        if hasattr(data, hook):
            setattr(joined, hook, getattr(data, hook))
    return joined
