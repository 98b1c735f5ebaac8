"""A replica's batches: their fingerprints, the epochs that they make up, and copies for the reference."""

from __future__ import annotations

import pickle
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from instep.probe.recorder import Recorder
from instep.records.folders import TrainingFolder
from instep.records.trace import Pass

_MOST_BATCHES = 4096  # of one pass that are fingerprinted

# A replay's are numbered by the batches that were trained on before, the others by the function's calls.
Copy = Literal["trained", "evaluated", "replayed"]


@dataclass
class Batch:
    rows: int = 0
    marks: list[int] = field(default_factory=list)
    content: float = 0.0
    arrays: Sequence[Any] = ()
    call: tuple[str, int] = ("", 0)  # the function that got it, and which of its calls that was
    is_whole: bool = True  # the function got no tensor besides these arrays, such as a ragged one or a scalar
    collectives: int = 0  # called since it was read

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


def copy_of(kind: Copy, call: tuple[str, int], files: TrainingFolder, rank: int) -> Path:
    """Where the candidate keeps a replica's batch for the reference."""
    return files.data(f"{kind}-{zlib.crc32(call[0].encode())}", rank, call[1])


def copy_of_draw(number: tuple[int, int], files: TrainingFolder, rank: int) -> Path:
    return files.data(f"draw-{number[0]}", rank, number[1])


def load_copies(paths: Sequence[Path], own: Batch) -> list[Sequence[Any]] | None:
    """The arrays of each of those batches, if all were kept and are of the same kind as one that was read here."""
    if not own.arrays or not all(path.exists() for path in paths):
        return None
    shards = [pickle.loads(path.read_bytes()) for path in paths]
    kinds = [[(array.dtype, array.ndim) for array in arrays] for arrays in (own.arrays, *filter(has_rows, shards))]
    return shards if len(kinds) > 1 and all(kind == kinds[0] for kind in kinds) else None


def has_rows(arrays: Sequence[Any]) -> bool:
    return bool(arrays and len(arrays[0]))


def joined(shards: Sequence[Sequence[Any]]) -> Batch | None:
    """None if they are padded to other lengths. An array without a row for each sample is the first shard's."""
    shards = list(filter(has_rows, shards))  # an empty batch may have any shape
    try:
        return Batch.of(
            [
                np.concatenate(each) if len(each[0]) == len(shards[0][0]) else each[0]
                for each in zip(*shards, strict=True)
            ]
        )
    except ValueError:
        return None


class Passes:
    """Collects batches into epochs and evaluations."""

    def __init__(self, recorder: Recorder, *, fingerprinted: bool) -> None:
        self._recorder, self._fingerprinted = recorder, fingerprinted
        self._open: dict[bool, Pass] = {}
        self._count = 0

    def write_unfinished(self) -> None:
        self._recorder.write(*self._open.values())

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
        if self._fingerprinted and len(one.fingerprints) < _MOST_BATCHES:
            one.fingerprints.append(batch.marks)

    def finish(self, *, training: bool) -> bool:
        """Whether there was one to finish."""
        one = self._open.pop(training, None)
        if one is not None:
            one.finished = True
            self._recorder.write(one)
        return one is not None
