"""A replica's batches: their fingerprints, the epochs that they make up, and copies for the reference."""

from __future__ import annotations

import pickle
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from instep.probe import recorder
from instep.probe.recorder import Recorder
from instep.records.folders import TrainingFolder
from instep.records.trace import Pass

_ALWAYS_KEPT_BYTES = 2_000_000  # a larger batch is copied only once the reference has turned out to need it
_MOST_BATCHES = 4096  # of one pass that are fingerprinted


@dataclass
class Batch:
    rows: int = 0
    marks: list[int] = field(default_factory=list)
    content: float = 0.0
    arrays: Sequence[Any] = ()
    call: tuple[str, int] = ("", 0)  # the function that got it, and which of its calls that was

    @classmethod
    def of(cls, arrays: Sequence[Any], *, fingerprinted: bool = True) -> Batch:
        rows = len(arrays[0]) if arrays else 0
        batch = cls(rows, arrays=arrays)
        if fingerprinted:
            batch.marks = [0] * rows
            for array in (array for array in arrays if len(array) == rows):
                batch.marks = [zlib.crc32(_bytes(array[row]), mark) for row, mark in enumerate(batch.marks)]
                if array.dtype.kind == "f":
                    batch.content += float(np.abs(array).sum(dtype=np.float64))
        return batch


def _bytes(row: Any) -> bytes:
    row = np.asarray(row)
    return repr(row.tolist()).encode() if row.dtype == object else row.tobytes()


def _copy(files: TrainingFolder, rank: int, call: tuple[str, int]) -> Path:
    return files.data(f"batch-{zlib.crc32(call[0].encode())}", rank, call[1])


def keep(this: Recorder, batch: Batch) -> None:
    if not this.plan.is_reference and (
        this.plan.observed.sample_copies or sum(array.nbytes for array in batch.arrays) < _ALWAYS_KEPT_BYTES
    ):
        _copy(this.files, this.rank, batch.call).write_bytes(pickle.dumps(list(batch.arrays)))


def candidates(own: Batch) -> Batch | None:
    """What the candidate's replicas trained on in the same call, joined, if it can stand in for the reference's own."""
    guide = recorder.current().guide
    paths = [_copy(TrainingFolder(Path(guide["source"])), rank, own.call) for rank in range(guide["ranks"])]
    if guide["other_script"] or not own.arrays or not all(path.exists() for path in paths):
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


class Passes:
    """Collects batches into epochs and evaluations."""

    def __init__(self, this: Recorder) -> None:
        self._recorder = this
        self._open: dict[bool, Pass] = {}
        self._count = 0
        this.before_end.append(lambda: this.write(*self._open.values()))

    def current(self, *, training: bool) -> Pass:
        if training not in self._open:
            loader = "training" if training else "evaluation"
            self._open[training] = Pass(self._count, loader, training=training, first_step=self._recorder.steps)
            self._count += 1
        return self._open[training]

    def add(self, batch: Batch, *, training: bool) -> None:
        one = self.current(training=training)
        one.batches += 1
        one.batch_size = one.batch_size or batch.rows
        if self._recorder.plan.controls.pinned_weights and len(one.fingerprints) < _MOST_BATCHES:
            one.fingerprints.append(batch.marks)

    def finish(self, *, training: bool) -> bool:
        """Whether there was one to finish."""
        one = self._open.pop(training, None)
        if one is not None:
            one.finished = True
            self._recorder.write(one)
        return one is not None
