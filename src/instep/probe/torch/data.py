"""A loader, a pass over it, and a batch on its way from the sampler to the script."""

from __future__ import annotations

import collections
import functools
import operator
import pickle
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils import data

from instep.records.folders import TrainingFolder
from instep.records.trace import Pass

_MOST_SAMPLES = 20_000_000  # in an epoch that is listed beforehand; a longer one is taken for endless


@dataclass
class Loader:
    """One of the script's DataLoaders."""

    torch_loader: Any
    sampler: Any  # of batches
    key: str  # the same on every rank
    site: str  # where it was made

    @property
    def dataset(self) -> Any:
        return self.torch_loader.dataset

    @property
    def is_stream(self) -> bool:
        return isinstance(self.dataset, data.IterableDataset)

    @property
    def dataset_size(self) -> int | None:
        return None if self.is_stream else length_of(self.dataset)

    @property
    def batch_size(self) -> int | None:
        inner = getattr(self.sampler, "batch_sampler", self.sampler)
        return self.torch_loader.batch_size or getattr(inner, "batch_size", None)

    @property
    def shuffles(self) -> bool:
        return _shuffles(self.sampler)

    @property
    def listable_length(self) -> int | None:
        length = None if self.is_stream else length_of(self.sampler)
        return length if length is not None and length * (self.batch_size or 1) <= _MOST_SAMPLES else None


class Order(list):  # type: ignore[type-arg]
    """A batch's indices, with what the probe wants of whoever fetches them."""

    rank = 0
    number = 0  # among all of this rank's batches
    epoch = 0
    shards: tuple[int, ...] = ()  # the sizes of the candidate's batches that were merged into it


class Exported(NamedTuple):
    """Stands for an index where the candidate has kept the sample itself."""

    folder: str
    rank: int
    batch: int
    position: int

    def load(self) -> Any:
        return _exported_batch(self.folder, self.rank, self.batch)[self.position]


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


@dataclass(eq=False)
class Epoch:
    """A pass while it runs."""

    record: Pass
    iterator: Any = None  # a weak reference
    served: list[list[Any]] = field(default_factory=list)
    exported: list[tuple[int, int]] = field(default_factory=list)  # the number and size of each batch that was copied
    sizes: collections.deque[int] = field(default_factory=collections.deque)  # ordered and not yet delivered
    unused: collections.deque[Fetched] = field(default_factory=collections.deque)
    began: float = field(default_factory=time.perf_counter)
    delivered_at: float = 0.0
    samples: int = 0
    is_evaluated: bool = False  # a model was called without gradients while it delivered

    @property
    def is_live(self) -> bool:
        return not self.record.finished and (self.iterator is None or self.iterator() is not None)


def plain(batch: Iterable[Any]) -> list[Any]:
    try:
        return list(map(operator.index, batch))
    except TypeError:
        return list(batch)


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError, OverflowError):
        return None


def _shuffles(sampler: Any, depth: int = 4) -> bool:
    if isinstance(sampler, data.DistributedSampler):
        return bool(sampler.shuffle)
    if isinstance(sampler, data.RandomSampler | data.SubsetRandomSampler) or getattr(sampler, "shuffle", 0) is True:
        return True
    inner = (getattr(sampler, name, None) for name in ("sampler", "batch_sampler"))
    return depth > 0 and any(_shuffles(item, depth - 1) for item in inner if item is not None)


@functools.lru_cache(maxsize=1)
def _exported_batch(folder: str, rank: int, batch: int) -> Any:
    return pickle.loads(TrainingFolder(Path(folder)).data("samples", rank, batch).read_bytes())
