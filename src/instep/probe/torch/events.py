"""What torch's adapter tells the session, in the order of a training. A control may set the fields that say so."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import nn

from instep.probe.torch import fingerprints
from instep.probe.torch.data import Epoch, Fetched, Loader, Order
from instep.probe.torch.placements import Position
from instep.records.computation import Site
from instep.records.trace import Phase, Step

# Setting up


class WrappedInDdp:
    pass


class HalfReduction:
    """The script asks for gradients to be reduced in half precision, or in a way of its own."""


@dataclass
class Materialised:
    """A module is about to get memory without values, by `to_empty`."""

    module: nn.Module


# Batches


@dataclass
class LengthAsked:
    loader: Loader
    ordinal: int  # of the loader's pass that is under way, or else of its next
    length: int | None = None  # a control may set it


@dataclass
class PassBegins:
    loader: Loader
    epoch: Epoch
    ordinal: int  # among that loader's passes
    batches: Iterable[Any] | None = None  # a control may set what is served in place of the sampler's


@dataclass
class SamplesRead:
    """In the main process or a loader's worker, as is `Collated`."""

    order: Order
    drew: bool  # from the global generators
    read: Callable[[list[Any]], Any]  # gives the samples for some indices
    samples: Any  # a control may set them


@dataclass
class Collated:
    order: Order
    samples: list[Any]
    collate: Callable[[list[Any]], Any]
    batch: Fetched  # a control may change it


ENDED = object()


@dataclass
class WholeBatch:
    """A data set that makes its batches itself has given one, or has ended."""

    epoch: Epoch
    ordinal: int  # among such passes
    data: Any  # `ENDED` at the end; a control may set it


@dataclass
class Batch:
    """The script gets a batch that was fingerprinted."""

    epoch: Epoch
    batch: Fetched
    data: Any


@dataclass
class PassTrains:
    """A pass turns out to be an epoch of training."""

    epoch: Epoch


@dataclass
class PassFinished:
    """Its last batch was delivered."""

    epoch: Epoch
    seconds: float


@dataclass
class PassLeft:
    """The script has no more use for it, finished or not."""

    epoch: Epoch


# Forward


class EvaluationBegins:
    pass


@dataclass
class Forward:
    """The outermost call of a model."""

    module: nn.Module
    inputs: Any
    with_gradients: bool
    place: int | None = None  # among the calls whose samples belong to this step

    @property
    def is_evaluation(self) -> bool:
        return not (self.with_gradients and self.module.training)

    @cached_property
    def samples(self) -> fingerprints.Rows:
        return fingerprints.of_rows(self.inputs)


class TrialsEnded:
    """The calls so far only served a pipeline to learn its shapes."""


@dataclass
class TrainedForward:
    """A `Forward` of a model that learns. Its tensors have their names by now."""

    module: nn.Module


@dataclass
class Operation:
    """A call of torch on a tensor that needs a gradient, with all else that goes into it."""

    place: str  # the function and the line, and how often that line has called it since the last backward pass
    data: list[torch.Tensor]  # a control may replace them
    numbers: list[float]  # tensors of one element are among them
    weights: list[torch.Tensor]
    activations: float  # a sum over the other tensors that need a gradient
    sizes: dict[float, float] = field(default_factory=dict)  # a control may name plain numbers, and their replacements


@dataclass
class Prepared:
    """A call of torch has made a tensor of others that need no gradient."""

    data: list[torch.Tensor]
    result: torch.Tensor


@dataclass
class Call:
    """Any call of torch or of a custom function, in a step whose computation is recorded."""

    name: str
    site: Site
    code: int  # a hash of its line's text
    arguments: list[Any]
    writes: bool  # to its arguments, as a collective does, whether or not autograd is told
    see_result: Callable[[Any], None] = lambda _: None  # an observer may set it


@dataclass
class Averaged:
    """An `Operation` has made one number of several items, by a mean or by dividing by a whole number."""

    place: str  # as in "train.py:42 117": the line, and the instruction
    count: int
    mean: torch.Tensor


@dataclass
class BatchNormalised:
    """By the statistics of this rank's batch."""

    layer: str
    size: int


@dataclass
class Draw:
    """The script has drawn random numbers, outside of a data set."""

    function: str
    site: str
    before: dict[str, int] | None  # the generators' marks, if it is between a batch and its backward pass
    value: Any  # a control may set it
    bounds: tuple[int, ...] = ()  # of whole numbers, which may be a batch's size


@dataclass
class UnseenDraw:
    """A generator has moved between a batch and its backward pass, through no function that is watched."""

    generator: str


@dataclass
class Collective:
    name: str
    first_argument: Any


@dataclass
class Reduced:
    """A plain `all_reduce` of a few numbers that need no gradient has ended. A control may change them."""

    place: str
    tensor: torch.Tensor
    is_a_sum: bool


# Backward


class BatchTrained:
    """The batch now counts towards the step: at its backward pass, or at the update if there was none to see."""


@dataclass
class Backward:
    loss: Any


@dataclass
class Gradient:
    name: str
    values: torch.Tensor


class NestedBackward:
    pass


class BackwardEnded:
    pass


@dataclass
class Clipping:
    parameters: list[torch.Tensor]
    norm: float | None = None  # if it is the script that asks for one


@dataclass
class EngineBackward:
    """An engine is about to divide this loss by its accumulation count."""

    loss: torch.Tensor
    accumulation: int


# Update


class OptimizerCalled:
    """In every step, and before a closure is."""


@dataclass
class Update:
    """An optimizer is about to apply the gradients."""

    optimizer: Any
    number: int  # of the optimizer, in the order of their first steps


@dataclass
class Stepped:
    """It has changed the weights. An engine may have it do so portion by portion, each with an `Update` of its own."""

    step: int


class UpdateSkipped:
    """The gradients so far are thrown away, as after an overflow."""


@dataclass
class StepInputs:
    """What has gone into a step."""

    losses: list[torch.Tensor] = field(default_factory=list)
    backwards: int = 0
    samples: int = 0
    model: int = 0  # the id of the first one that was called
    fetched: list[int] = field(default_factory=list)
    inputs: list[list[int]] = field(default_factory=list)
    content: float = 0.0


@dataclass
class Updated:
    """The optimizer has done. Observers complete `Recorder.step` now."""

    step: int
    lr: list[float]
    inputs: StepInputs


@dataclass
class EngineStepped:
    """With gradients that it keeps from the script."""

    norm: Any  # theirs as it took them, if it has computed that
    limit: float  # to which it clips, or 0


@dataclass
class SchedulerMade:
    scheduler: Any


# Gets a span of the flat shard: what the optimizer added there, in memory that may be written to, where it starts in
# the shard, and where it lies in the whole.
SeeChange = Callable[[torch.Tensor, int, Position], None]


@dataclass
class Overwriting:
    """A control is about to replace an updated tensor, and shows the change to an observer that sets `see`.

    So both are done in one pass over the tensor, and no copy of it is needed.
    """

    name: str
    see: SeeChange | None = None


@dataclass
class StepEnded:
    record: Step
    is_first_turn: bool


@dataclass
class PhaseBegins:
    phase: Phase


@dataclass
class PlateauDecision:
    """A scheduler is asked to decide on a figure."""

    figure: Any
