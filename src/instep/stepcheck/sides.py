"""One side's traces, step by step, with the sketches as arrays."""

import base64
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from instep.records.facts import Facts
from instep.records.trace import BUCKETS, PART_GROUPS, Pass, RankTrace, Sketch, Step, pack, part_group

Array = NDArray[np.float64]
# All the indices of a rank's pass, by kind ("order", or "order-in-whole" for a subset), rank and pass number.
Orders = Callable[[str, int, int], NDArray[np.int64] | None]
_ZERO = pack([0.0] * BUCKETS)


def unpack(sketch: Sketch) -> Array:
    return np.frombuffer(base64.b64decode(sketch), dtype="<f4").astype(np.float64)


def _unpack_all(sketches: list[Sketch]) -> NDArray[np.float32]:
    """In one call of the decoder, which would stop at a sketch's padding."""
    padded = np.frombuffer(base64.b64decode("".join(sketches).replace("=", "A")), dtype=np.uint8)
    return padded.reshape(len(sketches), len(_ZERO) * 3 // 4)[:, : 4 * BUCKETS].copy().view("<f4")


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


@dataclass(frozen=True)
class Layout:
    """Of ranks that work together within a pass of the model."""

    recorded: list[RankTrace]  # before `layouts.assembly` made them whole
    teams: list[tuple[int, ...]]  # each computes one replica
    readers: list[int]  # a rank for each team, which alone counts its samples
    stages: list[int]  # each rank's first
    has_parts: bool  # it is known that ranks hold different parts of the model, and compute with just those
    cuts_samples: bool  # see `teams.cutting_samples`
    by_position: bool = False  # the parts have no place in a whole


@dataclass(frozen=True)
class _Wholes:
    """Which ranks' parts make up a tensor."""

    groups: NDArray[np.int64]  # [copy, piece]: a holder of each piece
    of_rank: NDArray[np.int64]  # the copy that each rank belongs to

    @classmethod
    def of(cls, pieces: Sequence[int | None]) -> "_Wholes":
        holders: dict[int | None, list[int]] = {}
        of_rank = []
        for rank, piece in enumerate(pieces):
            of_rank.append(len(holders.setdefault(piece, [])))
            holders[piece].append(rank)
        groups = [[ranks[copy % len(ranks)] for ranks in holders.values()] for copy in range(max(of_rank) + 1)]
        return cls(np.array(groups), np.array(of_rank))


@dataclass
class Side:
    traces: list[RankTrace]
    orders: Orders = lambda kind, rank, number: None
    in_half_precision: bool = False  # it asked for that, and was not kept to float32
    layout: Layout | None = None

    @cached_property
    def readers(self) -> "Side":
        """For what concerns the samples, of which a team has one batch."""
        if not self.layout:
            return self
        return replace(self, traces=[self.traces[rank] for rank in self.layout.readers], layout=None)

    @property
    def is_split(self) -> bool:
        """A rank computes only a part of what one process would from its samples."""
        return bool(self.layout and (self.layout.has_parts or self.readers.world < self.world))

    @property
    def copied(self) -> list[str]:
        """The tensors whose gradient is held by several ranks, which must agree on it."""
        names = names_in(self.records[0], "gradient") if self.records else []
        return [name for name in names if name not in self._wholes or len(self._wholes[name].groups[0]) < self.world]

    @property
    def starts_in_parts(self) -> bool:
        """Its initial values may then depend on the number of ranks."""
        return self.facts.initialised_in_shards or bool(self.layout and self.layout.has_parts)

    def counts(self, reference: "Side") -> list[float]:
        """By which a healthy or a faulty script may scale: of its ranks, its teams, and a team's ranks."""
        ranks, replicas = self.world / reference.world, self.readers.world / reference.readers.world
        return list(dict.fromkeys([ranks, replicas, ranks / replicas]))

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
        return {name for pieces in self._pieces for name in pieces}

    @cached_property
    def _pieces(self) -> list[dict[str, int]]:
        return [{name: piece for step in trace.steps for name, piece in step.pieces.items()} for trace in self.traces]

    @cached_property
    def _wholes(self) -> dict[str, _Wholes]:
        once = cache(_Wholes.of)  # most tensors are cut alike
        return {name: once(tuple(pieces.get(name) for pieces in self._pieces)) for name in self.sharded}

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
    def reads_a_stream(self) -> bool:
        return any(passes[0].dataset_size is None for passes in self.epochs)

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

    def sharing_all_draws(self) -> "Side":
        traces = [replace(trace, facts=replace(trace.facts, unmatched_draws=())) for trace in self.traces]
        return replace(self, traces=traces)

    def samples(self, record: int) -> int:
        return sum(step.samples for step in self.records[record])

    @property
    def is_keras(self) -> bool:
        return any(trace.header.is_keras for trace in self.traces)

    @property
    def on_tensorflow(self) -> bool:
        return self.is_keras and not self.facts.keras_on_torch

    @property
    def statistics_per_rank(self) -> tuple[str, ...]:
        """The buffers that a normalisation layer computes from one rank's samples."""
        return self.facts.batchnorm_buffers if self.facts.batchnorm else self.facts.instancenorm_buffers

    def sketches(self, record: int, field: str, names: Sequence[str], *, add_shards: bool = True) -> Array:
        """`[rank, tensor, bucket]`, with zeros for a tensor that is missing. Each rank gets a sharded tensor whole."""
        found = np.zeros((self.world, len(names), BUCKETS))
        for rank, step in enumerate(self.records[record]):
            stored = getattr(step, field) or (step.gradient if field == "before_clipping" else {})
            found[rank] = _unpack_all([stored.get(name, _ZERO) for name in names])
        for place, name in enumerate(names if add_shards else ()):
            if wholes := self._wholes.get(name):
                found[:, place] = found[wholes.groups, place].sum(axis=1)[wholes.of_rank]
        return found

    def loss(self, record: int) -> float | None:
        losses = [step.loss for step in self.records[record]]
        return None if None in losses else sum(loss or 0.0 for loss in losses) / len(losses)

    def parts(self, record: int) -> Array:
        """Each backward pass's own gradient, `[pass, bucket]`, scaled so that their sum is the ranks' mean."""
        by_rank = [[unpack(part) for part in step.parts] for step in self.records[record]]
        if self.layout and self.layout.has_parts:
            teams = (zip(*(by_rank[rank] for rank in team), strict=False) for team in self.layout.teams)
            by_rank = [[np.sum(same_pass, axis=0) for same_pass in team] for team in teams]
        stored = [part for parts in by_rank for part in parts]
        return np.array(stored).reshape(-1, PART_GROUPS * BUCKETS) / len(by_rank)


def batch_ratio(candidate: Side, reference: Side) -> float:
    """The candidate's global batch, over the one that the reference's script takes when it is left alone."""
    if reference.facts.enlarged:
        return reference.facts.enlarged
    if reference.facts.given_option:
        return candidate.readers.world / reference.readers.world
    known = candidate.records and reference.records and candidate.samples(0) and reference.samples(0)
    return candidate.samples(0) / reference.samples(0) if known else 1.0
