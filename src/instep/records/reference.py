"""What a reference must know of the candidate, to train on the same samples in each step."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from instep.records.folders import TrainingFolder

# What a reference makes of the ranks' batches: one, as many others of the same samples, or one rank's in each step.
Deal = Literal["joined", "redealt", "replayed"]


def redealt(samples: int, seat: int, seats: int) -> list[int]:
    """The places of a rank's samples in the joined batch. A single team gets another order, and other micro-batches."""
    return list(range(seat, samples, seats)) if seats > 1 else [*range(0, samples, 2), *range(1, samples, 2)]


@dataclass(frozen=True)
class CandidatePass:
    """One pass over a loader, on all of the candidate's ranks that made it."""

    training: bool
    listed: bool  # the reference's batches are made from the candidate's, and not by its own sampler
    numbers: list[tuple[int, int]]  # each rank, and the pass's number there
    take: int  # so many batches of each rank ...
    give: int  # ... become so many of the reference's
    length: int | None  # in batches
    dropped: int
    dataset_size: int | None
    batch_size: int | None  # for the reference, in an evaluation
    ranks_kept: list[int]  # whose samples the reference evaluates
    first_step: int
    batches_per_step: int


@dataclass(frozen=True)
class WholeBatches:
    """A pass over a data set that makes its batches itself, of which the candidate has kept copies."""

    number: int  # the same on every rank
    batches: int
    finished: bool
    first_step: int
    batches_per_step: int


@dataclass(frozen=True)
class CandidateLoader:
    key: str
    site: str
    dataset_size: int | None
    shuffled: bool
    batch_size: int | None
    passes: list[CandidatePass]


@dataclass(frozen=True)
class ReferencePlan:
    """The defaults match nothing."""

    source: str = ""  # the candidate's folder
    readers: list[int] = field(default_factory=list)  # the candidate's ranks, or one for each team of them
    seats: list[int] = field(default_factory=list)  # each of the reference's ranks' team, if it has teams
    other_script: bool = False
    # Batches.
    deal: Deal = "joined"
    first_step_samples: float | None = None  # a rank of the reference stops after a first step with another number
    merged: int = 1  # how many of the candidate's batches make one of the reference's
    in_turn: bool = False  # the reference takes the ranks' batches one after another
    option: tuple[str, int] | None = None  # the script's own for its batch size, and the value to give it
    has_other_options: bool = False  # to try, if its batches have to be enlarged
    own_batch: Literal["never", "if-changed", "always"] = "never"  # when the reference's own batch size stands
    batch_sizes: list[int] = field(default_factory=list)  # Keras: the global batch of each call that named one
    lengths: list[tuple[int, int]] = field(default_factory=list)  # Keras: see `Facts`
    evaluated_rank: int | None = None  # Keras: whose batches the reference evaluates in place of its own
    loaders: list[CandidateLoader] = field(default_factory=list)
    whole_batches: list[WholeBatches] = field(default_factory=list)
    cuts_samples: bool = False  # its ranks seem to have a part of each sample
    exported: bool = False  # the candidate has kept the samples themselves
    inputs: list[list[list[list[int]]]] = field(default_factory=list)  # fingerprints by step, forward pass and rank
    # Random draws.
    drawing_ranks: list[int] = field(default_factory=list)
    widen: int = 0  # a draw of so many rows picks a rank's batch, and is answered with all ranks' draws
    tapes: list[tuple[int, int]] = field(default_factory=list)  # for each backward pass of a replay: whose, and which
    reshapes: bool = False  # a replay gets the rank's data even where the script made another shape
    # The model.
    plain_updates: bool = False  # see `Facts.reduces_in_step`
    weights: dict[str, list[int]] = field(default_factory=dict)  # shapes by name
    buffers: dict[str, list[int]] = field(default_factory=dict)
    batchnorm_layers: list[str] = field(default_factory=list)
    batchnorm_sizes: list[int] = field(default_factory=list)

    @property
    def files(self) -> TrainingFolder:
        """The candidate's."""
        return TrainingFolder(Path(self.source))

    @property
    def ranks(self) -> int:
        return len(self.readers) or 1

    def to_json(self) -> str:
        # Not `asdict` of the whole, which would copy every fingerprint.
        return json.dumps(vars(self), default=asdict)

    @classmethod
    def from_json(cls, text: str) -> ReferencePlan:
        stored = json.loads(text)
        for loader in stored["loaders"]:
            loader["passes"] = [
                CandidatePass(**{**one, "numbers": list(map(tuple, one["numbers"]))}) for one in loader["passes"]
            ]
        stored["loaders"] = [CandidateLoader(**loader) for loader in stored["loaders"]]
        stored["whole_batches"] = [WholeBatches(**one) for one in stored["whole_batches"]]
        stored["option"] = stored["option"] and tuple(stored["option"])
        stored["tapes"] = list(map(tuple, stored["tapes"]))
        stored["lengths"] = list(map(tuple, stored["lengths"]))
        return cls(**stored)
