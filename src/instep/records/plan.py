"""What the orchestrator asks of the probe in one training: what to record, and what to change."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from instep.records.folders import TrainingFolder

PLAN_VARIABLE = "INSTEP_PLAN"
RANKS_HERE_VARIABLE = "INSTEP_RANKS_HERE"


class Placed(NamedTuple):
    """What a rank's weight is in the whole model."""

    name: str
    shape: list[int]
    axis: int = 0
    strips: list[list[int]] | None = None  # the ranges along that axis which the rank holds, unless it holds all


class Shifts(NamedTuple):
    """How a training takes turns with another."""

    other: str  # its folder
    steps: float  # of a shift, on average. A fraction keeps the rests out of step with the script's own periods
    goes_first: bool


@dataclass(frozen=True)
class Observed:
    """What is recorded beyond each step's time, loss and rate, and the logs. None of it changes the training."""

    samples: bool = False  # fingerprints of every sample that is trained on or evaluated
    sample_copies: bool = False  # the samples themselves, where indices won't find them on the other side
    tensors: bool = False  # sketches of each tensor's start, gradient and update, and of the buffers
    backward_passes: bool = False  # a sketch of each backward pass's own gradient
    own_gradients: bool = False  # a sketch of each tensor's gradient on this rank, before it is reduced
    reductions: bool = False  # the collectives behind a loss or a logged figure, and what schedulers decide on
    tape: bool = False  # all that went into each loss besides the weights, for a replay
    computation: tuple[int, ...] = ()  # every operation, from the first of these optimizer calls to the last
    strips: dict[str, int] = field(default_factory=dict)  # of these weights, along that axis


@dataclass(frozen=True)
class Controls:
    """What is changed in the training, so that a legitimate difference doesn't look like a fault. Each stands alone."""

    seeding: bool = False  # of the generators that the script leaves unseeded
    pinned_weights: bool = False  # set to known values after each step, so that no error builds up
    pin_seed: int = 0
    redrawn_weights: dict[str, float] = field(default_factory=dict)  # start from the probe's noise, of this RMS
    # For a model that is split by hand: by rank, and by the name that the weight has there.
    placements: list[dict[str, Placed]] = field(default_factory=list)
    whole_sizes: dict[str, float] = field(default_factory=dict)  # the RMS of the weights that are cut
    blind_noise: bool = False  # redrawn weights are the same whichever way their parts are put together
    rescaled_weights: bool = False  # start 0.1% larger, so that the first step, which is not pinned, rounds anew
    nudged_weights: bool = False  # moved by an ulp, to measure what rounding alone does
    reset_statistics: bool = False  # BatchNorm's, after each step
    no_statistics: bool = False  # BatchNorm doesn't look at the batch, so samples can change ranks
    float32: bool = False  # in place of half precision, TF32 and compressed gradients
    no_low_rank: bool = False  # PowerSGD, whose reduction loses by design
    no_dropout: bool = False
    no_compile: bool = False  # torch.compile would trace what watches or changes single operations
    no_xla: bool = False  # Keras only
    smooth_kinks: bool = False  # of ReLU and max pooling, in the backward pass
    seeded_samples: bool = False  # augmentation, collation and Keras's noise follow from the sample alone
    read_ahead: bool = False  # an epoch's whole order, and a few of its samples, as it begins
    shaken_evaluation: bool = False  # other predictions, to see which logged figures follow them
    short_epochs: bool = False
    accumulation: int = 1  # batches per step: short epochs keep their length modulo this
    whole_loaders: tuple[str, ...] = ()  # never shortened
    # These act on a reference alone.
    matched_samples: bool = False  # it trains on the candidate's
    matched_batch_size: bool = False  # the script's own option for its batch size is set to the global batch
    replayed_draws: bool = False  # it gets the random numbers that the ranks drew in each step
    other_permutations: bool = False  # in place of those among them that don't fit its batch
    replayed_tape: bool = False  # it computes what one of the ranks did, by `Observed.tape`
    batchnorm_by_rank: bool = False  # it normalises each rank's samples on their own


FULL_RUN = Controls(seeding=True, matched_samples=True, matched_batch_size=True, replayed_draws=True)
STEP_CHECK = replace(
    FULL_RUN,
    pinned_weights=True,
    reset_statistics=True,
    float32=True,
    no_low_rank=True,
    no_dropout=True,
    no_xla=True,
    seeded_samples=True,
    read_ahead=True,
    batchnorm_by_rank=True,
)


@dataclass(frozen=True)
class Plan:
    """By default, that of a full run."""

    folder: str = ""
    temporary: str = ""  # the training's own TMPDIR
    observed: Observed = field(default_factory=Observed)
    controls: Controls = field(default_factory=lambda: FULL_RUN)
    ranks: int = 1
    force_ranks: bool = True  # hold a script or command that starts its own ranks to that number
    layout: Literal["ranks", "command"] = "ranks"  # a process for each rank, or a command that starts them itself
    seed: int = 0
    steps: int | None = None  # the budget
    gpu: bool = False
    trackers: bool = False  # let the script reach its experiment trackers
    is_reference: bool = False  # it waits for a `ReferencePlan`, which is made from the candidate's traces
    is_followed: bool = True  # by a reference, which wants its random draws
    is_watched: bool = False  # as by `instep watch`
    is_timed: bool = False  # by the phases of each step
    shifts: Shifts | None = None
    spare_devices: int = 0  # shown to a reference whose script refuses to run with one
    count_argument: int | None = None  # the place of the rank count among the arguments that `spawn` passes on
    # Set by the checks of checkpoints.
    restart: Literal["", "unbroken", "restarted", "saving", "reloading"] = ""  # this training's part in them
    snapshots_after: int = 0  # steps before which no checkpoint is restarted from
    saved_by: str = ""  # the folder of the training whose checkpoints are reloaded
    by_parts: bool = False  # `reload` goes by what each rank holds, even of a model that is whole on each
    weights_only: bool = False  # a model that is spread over ranks is never called for a prediction

    @property
    def files(self) -> TrainingFolder:
        return TrainingFolder(Path(self.folder))

    @property
    def ranks_here(self) -> int:
        """In a training: how many ranks a launcher is to start on this node."""
        return int(os.environ.get(RANKS_HERE_VARIABLE) or self.ranks)

    @property
    def pause(self) -> float:
        """Seconds between a waiting rank's looks at the shared folder: all ranks together make 100 a second."""
        return min(0.01 * self.ranks, 5.0)

    @property
    def follows_every_step(self) -> bool:
        """Otherwise the probe looks at the model's calls and the samples in the first steps only."""
        on = self.controls
        acting = on.pinned_weights or on.reset_statistics or on.seeded_samples or on.batchnorm_by_rank
        return acting or self.observed != Observed()

    @classmethod
    def step_check(cls, steps: int | None = None) -> Plan:
        return cls(observed=Observed(samples=True, tensors=True, reductions=True), controls=STEP_CHECK, steps=steps)

    def controlling(self, **controls: Any) -> Plan:
        return replace(self, controls=replace(self.controls, **controls))

    def observing(self, **observed: Any) -> Plan:
        return replace(self, observed=replace(self.observed, **observed))

    def confirming(self, on: bool = True) -> Plan:
        """For a run in which rounding can't pass for a fault, and whose gradients can be taken apart."""
        return self.controlling(smooth_kinks=on, rescaled_weights=on).observing(backward_passes=on)

    def nudged(self) -> Plan:
        return self.controlling(nudged_weights=True)

    def replaying(self) -> Plan:
        """For a pair that keeps the script's own precision, randomness and batch size."""
        own = self.confirming(False).controlling(float32=False, no_dropout=False, batchnorm_by_rank=False)
        own = own.controlling(matched_batch_size=False, replayed_draws=False, replayed_tape=True, no_compile=True)
        return own.observing(own_gradients=True, tape=True)

    @classmethod
    def load(cls, path: str) -> Plan:
        stored = json.loads(Path(path).read_bytes())
        observed, controls = Observed(**stored.pop("observed")), Controls(**stored.pop("controls"))
        observed = replace(observed, computation=tuple(observed.computation))
        placements = [{name: Placed(*one) for name, one in rank.items()} for rank in controls.placements]
        controls = replace(controls, whole_loaders=tuple(controls.whole_loaders), placements=placements)
        stored["shifts"] = stored["shifts"] and Shifts(*stored["shifts"])
        return cls(observed=observed, controls=controls, **stored)
