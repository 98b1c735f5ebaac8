"""Lists an epoch's batches as it begins: to keep its whole order, and to leave the middle of a long one out."""

from __future__ import annotations

import array
import contextlib
import itertools
import json
import os
import sys
from pathlib import Path
from typing import Any

from torch.utils import data

from instep.probe.session import Session
from instep.probe.torch import fingerprints, generators
from instep.probe.torch.adapter.fetching import Fetching
from instep.probe.torch.data import Loader, length_of, plain
from instep.probe.torch.events import LengthAsked, PassBegins
from instep.records.folders import read_json
from instep.records.trace import Pass


class ListedEpochs:
    def __init__(self, session: Session, fetching: Fetching) -> None:
        self._session, self._plan, self._fetching = session, session.plan, fetching
        controls = session.plan.controls
        self._reads_ahead = controls.read_ahead
        # A reference that follows the candidate gets its short epochs from there.
        self._shortens = controls.short_epochs and not (session.plan.is_reference and controls.matched_samples)
        self._drops: dict[tuple[str, int], int] = {}
        session.events.on(LengthAsked, self._tell_length)
        session.events.on(PassBegins, self._list)

    def _tell_length(self, event: LengthAsked) -> None:
        if event.length is None:
            event.length = len(event.loader.sampler) - self._drop(event.loader)

    def _list(self, event: PassBegins) -> None:
        loader, record = event.loader, event.epoch.record
        if self._reads_ahead and record.dataset_size:
            record.dataset_mark = self._mark(loader.dataset, record.dataset_size)
        if event.batches is not None or (length := loader.listable_length) is None:
            return
        batches = [plain(batch) for batch in loader.sampler]
        record.whole_samples, record.dropped = sum(map(len, batches)), self._drop(loader)
        record.length = length - record.dropped
        if self._reads_ahead and not self._plan.is_reference:
            self._save_orders(loader, record, list(itertools.chain(*batches)))
        event.batches = event.epoch.served = batches[:1] + batches[1 + record.dropped :]

    def _save_orders(self, loader: Loader, record: Pass, indices: list[Any]) -> None:
        """For the rules on overlap and order.

        Ranks may hold different subsets of one data set: disjoint shards, or splits that were drawn apart.
        """
        files, rank, whole = self._plan.files, self._session.recorder.rank, loader.dataset
        _save(files.data("order", rank, record.number), indices)
        while isinstance(whole, data.Subset):
            within = plain(whole.indices)
            whole, indices = whole.dataset, [within[index] for index in indices]
        if whole is not loader.dataset and (size := length_of(whole)):
            record.whole_mark = self._mark(whole, size)
            _save(files.data("order-in-whole", rank, record.number), indices)

    def _mark(self, dataset: Any, size: int) -> int | None:
        """A fingerprint of a few samples, to tell whether two ranks' indices mean the same."""
        try:
            with self._fetching.reading(), generators.borrowed():
                generators.seed(0)
                return fingerprints.of([(dataset[index],) for index in (0, size // 3, size // 2, size - 1)])
        except Exception:  # its keys are no integers
            return None

    def _drop(self, loader: Loader) -> int:
        if not self._shortens or not (length := loader.listable_length):
            return 0
        # Schedules are often sized by a loader that Accelerate has yet to shard, so it must shrink in proportion.
        state = getattr(sys.modules.get("accelerate.state"), "AcceleratorState", None)
        unsharded = type(loader.sampler) is data.BatchSampler and not hasattr(loader.sampler.sampler, "num_replicas")
        shards = state().num_processes if unsharded and state and state._shared_state else 1
        asked = loader.key, -(-length // shards)
        if asked not in self._drops:
            self._drops[asked] = self._agree_on_drop(*asked)
        return int(shards * self._drops[asked])

    def _agree_on_drop(self, loader: str, length: int) -> int:
        """How many batches to leave out, so that the budget reaches three epochs. All ranks get the first one's answer.

        Ranks whose epochs differ in length thus still differ by as much, and an epoch's length modulo the
        accumulation count is kept, so shortening neither makes nor hides a fault.
        """
        plan = self._plan
        budget, accumulation = plan.steps or 0, plan.controls.accumulation
        drop = 0
        if loader not in plan.controls.whole_loaders and length > max(2, (budget - 1) // 2) * accumulation:
            most = max(2, budget // 3) * accumulation
            unit = accumulation if accumulation > 1 else 4 if most >= 8 else 1
            drop = -((most - length) // unit) * unit
        agreed, draft = plan.files.message("drop", loader), plan.files.message("draft", os.urandom(4).hex())
        draft.write_text(json.dumps(drop))
        with contextlib.suppress(FileExistsError):
            os.link(draft, agreed)
        drop = read_json(agreed)
        return drop if drop < length else 0


def _save(path: Path, indices: list[Any]) -> None:
    with contextlib.suppress(TypeError, OverflowError):
        path.write_bytes(array.array("q", indices).tobytes())
