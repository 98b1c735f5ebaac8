"""Reads one batch, in the main process or a loader's worker, and fingerprints its samples on the way."""

from __future__ import annotations

import functools
import pickle
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only

from instep.probe import recorder
from instep.probe.torch import collation, fingerprints, generators
from instep.records.folders import TrainingFolder


class Exported(NamedTuple):
    """Stands for an index where the candidate has kept the sample itself."""

    folder: str
    rank: int
    batch: int
    position: int


class Order(list):  # type: ignore[type-arg]
    """A batch's indices, with what the probe wants of whoever fetches them."""

    rank = 0
    number = 0  # among all of this rank's batches
    epoch = 0
    shards: tuple[int, ...] = ()  # the sizes of the candidate's batches that were merged into it


@dataclass
class Fetched:
    data: Any
    samples: int
    number: int = 0
    fingerprints: list[int] = field(default_factory=list)
    content: float = 0.0
    randomness: int | None = None  # the state of the generators, if reading the samples drew from them
    random_collation: bool = False  # and the two sides may not have been given the same draws

    def pin_memory(self) -> Fetched:
        self.data = torch.utils.data._utils.pin_memory.pin_memory(self.data)
        return self


active = False


def fetch(original: Any, fetcher: Any, order: Any) -> Any:
    global active
    if not isinstance(order, Order):
        return original(fetcher, order)
    plan, collate = recorder.current().plan, fetcher.collate_fn
    fetcher.collate_fn, outer, active = (lambda samples: samples), active, True
    try:
        before = generators.marks()
        samples = [_load(key) for key in order] if isinstance(order[0], Exported) else original(fetcher, list(order))
        after = generators.marks()
        randomness = generators.drawn_between(before, after)
        if randomness is not None and plan.controls.pinned_weights and order[0] is not None:
            samples = [_read_seeded(original, fetcher, index, order.epoch) for index in order]
        if not isinstance(samples, list):  # a data set that reads and collates whole batches
            return Fetched(collate(samples), len(order), order.number)
        marks = [fingerprints.of(sample) for sample in samples]
        if plan.observed.sample_copies:
            kept = tree_map_only(torch.Tensor, torch.clone, samples)  # a view would take its whole storage along
            plan.files.data("samples", order.rank, order.number).write_bytes(pickle.dumps(kept, protocol=4))
        batch = Fetched(collate(samples), len(samples), order.number, marks, randomness=randomness)
        if generators.drawn_between(after, generators.marks()) is not None:
            parts = collation.seeded(collate, samples, marks, order.shards) if plan.controls.pinned_weights else []
            data = collation.concatenated(parts) if parts else None
            if parts and data is None:
                collation.paste(parts, batch.data)
            batch.data, batch.random_collation = batch.data if data is None else data, data is None
        batch.content = fingerprints.content(batch.data)
        return batch
    finally:
        fetcher.collate_fn, active = collate, outer


def mark_dataset(dataset: Any, size: int) -> int | None:
    """A fingerprint of a few samples, to tell whether two ranks' indices mean the same."""
    global active
    outer, active = active, True
    try:
        with generators.borrowed():
            generators.seed(0)
            return fingerprints.of([(dataset[index],) for index in (0, size // 3, size // 2, size - 1)])
    except Exception:  # its keys are no integers
        return None
    finally:
        active = outer


def _read_seeded(original: Any, fetcher: Any, index: Any, epoch: int) -> Any:
    """Augmentation depends on the sample and the epoch alone, whichever rank or worker reads it."""
    with generators.borrowed():
        generators.seed(zlib.crc32(f"{epoch} {index!r}".encode()))
        return original(fetcher, [index])[0]


def _load(key: Exported) -> Any:
    return _exported_batch(key.folder, key.rank, key.batch)[key.position]


@functools.lru_cache(maxsize=1)
def _exported_batch(folder: str, rank: int, batch: int) -> Any:
    return pickle.loads(TrainingFolder(Path(folder)).data("samples", rank, batch).read_bytes())
