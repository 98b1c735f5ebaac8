"""One side's traces, step by step, with the sketches as arrays."""

import base64
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from instep.records.facts import Facts
from instep.records.trace import BUCKETS, PART_GROUPS, Pass, RankTrace, Sketch, Step, part_group

Array = NDArray[np.float64]
# All the indices of a rank's pass, by kind ("order", or "order-in-whole" for a subset), rank and pass number.
Orders = Callable[[str, int, int], NDArray[np.int64] | None]
_ZERO = np.zeros(BUCKETS)


def unpack(sketch: Sketch) -> Array:
    return np.frombuffer(base64.b64decode(sketch), dtype="<f4").astype(np.float64)


def norm(sketches: Array) -> Any:
    return np.linalg.norm(sketches, axis=-1)


def multiple(ours: Array, theirs: Array) -> float:
    """The factor that brings `theirs` closest to `ours`."""
    return float((ours * theirs).sum() / (theirs * theirs).sum())


def whole_model(names: Sequence[str], sketches: Array) -> Array:
    """Tensors' sketches, `[tensor, bucket]`, in the form of `Step.parts`."""
    sections = np.zeros((PART_GROUPS, BUCKETS))
    np.add.at(sections, [part_group(name) for name in names], sketches)
    return sections.ravel()


def names_in(steps: Iterable[Step], field: str) -> list[str]:
    return list(dict.fromkeys(name for step in steps for name in getattr(step, field)))


@dataclass
class Side:
    traces: list[RankTrace]
    orders: Orders = lambda kind, rank, number: None
    in_half_precision: bool = False  # it asked for that, and was not kept to float32

    @property
    def world(self) -> int:
        return len(self.traces)

    @property
    def ranks(self) -> list[int]:
        return [trace.header.rank for trace in self.traces]

    @cached_property
    def records(self) -> list[list[Step]]:
        """Each call of an optimizer, as every rank recorded it."""
        return [list(steps) for steps in zip(*(trace.steps for trace in self.traces), strict=False)]

    @cached_property
    def sharded(self) -> set[str]:
        return {name for trace in self.traces for step in trace.steps for name in step.sharded}

    @cached_property
    def shapes(self) -> dict[str, list[int]]:
        return {name: shape for steps in self.records for name, shape in steps[0].shapes.items()}

    @cached_property
    def facts(self) -> Facts:
        return Facts.of_any(trace.facts for trace in self.traces)

    @cached_property
    def epochs(self) -> list[list[Pass]]:
        """The training passes that every rank made, each as the ranks recorded it."""
        per_rank = [[one for one in trace.passes if one.training] for trace in self.traces]
        return [list(passes) for passes in zip(*per_rank, strict=False)]

    @property
    def has_uneven_epochs(self) -> bool:
        """Whether the ranks' loaders have different numbers of batches."""
        return any(len({one.length for one in passes}) > 1 for passes in self.epochs)

    @property
    def is_coarse(self) -> bool:
        return self.in_half_precision or bool(self.facts.low_precision)

    @property
    def steps(self) -> int:
        return self.records[-1][0].step + 1 if self.records else 0

    def samples(self, record: int) -> int:
        return sum(step.samples for step in self.records[record])

    @property
    def on_tensorflow(self) -> bool:
        return bool(self.traces) and self.traces[0].header.framework != "torch" and not self.facts.keras_on_torch

    @property
    def statistics_per_rank(self) -> tuple[str, ...]:
        """The buffers that a normalisation layer computes from one rank's samples."""
        return self.facts.batchnorm_buffers if self.facts.batchnorm else self.facts.instancenorm_buffers

    def sketches(self, record: int, field: str, names: Sequence[str], *, add_shards: bool = True) -> Array:
        """`[rank, tensor, bucket]`, with zeros for a tensor that is missing. Each rank gets a sharded tensor whole."""
        found = np.zeros((self.world, len(names), BUCKETS))
        for rank, step in enumerate(self.records[record]):
            stored = getattr(step, field) or (step.gradient if field == "before_clipping" else {})
            for place, name in enumerate(names):
                found[rank, place] = unpack(stored[name]) if name in stored else _ZERO
        if add_shards and (split := [place for place, name in enumerate(names) if name in self.sharded]):
            found[:, split] = found[:, split].sum(axis=0)
        return found

    def loss(self, record: int) -> float | None:
        losses = [step.loss for step in self.records[record]]
        return None if None in losses else sum(loss or 0.0 for loss in losses) / len(losses)

    def parts(self, record: int) -> Array:
        """Each backward pass's own gradient, `[pass, bucket]`, scaled so that their sum is the ranks' mean."""
        stored = [unpack(part) for step in self.records[record] for part in step.parts]
        return np.array(stored).reshape(-1, PART_GROUPS * BUCKETS) / self.world


def batch_ratio(candidate: Side, reference: Side) -> float:
    """The candidate's global batch, over the one that the reference's script takes when it is left alone."""
    if reference.facts.enlarged:
        return reference.facts.enlarged
    if reference.facts.given_option:
        return candidate.world / reference.world
    known = candidate.records and reference.records and candidate.samples(0) and reference.samples(0)
    return candidate.samples(0) / reference.samples(0) if known else 1.0
