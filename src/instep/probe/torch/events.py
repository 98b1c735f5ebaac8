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
from instep.probe.torch.sketches import Shard
from instep.records.trace import Step

# Setting up


@dataclass
class OptionsParsed:
    """The script has read its command line with argparse."""

    values: dict[str, int]  # the whole numbers, by option; a control may set them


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


@dataclass
class WholeBatch:
    """A data set that makes its batches itself has given one, or has ended."""

    epoch: Epoch
    ordinal: int  # among such passes
    data: Any  # None at the end; a control may set it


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


# Backward


class BatchTrained:
    """The batch now counts towards the step: at its backward pass, or at the update if there was none to see."""


class Backward:
    pass


class NestedBackward:
    pass


class BackwardEnded:
    pass


@dataclass
class Clipping:
    parameters: list[torch.Tensor]


# Update


@dataclass
class Update:
    """An optimizer is about to apply the gradients."""

    optimizer: Any
    number: int  # of the optimizer, in the order of their first steps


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
class SchedulerMade:
    scheduler: Any


# Gets a span of the flat shard: what the optimizer added there, in memory that may be written to, and where it starts.
SeeChange = Callable[[torch.Tensor, Shard, int], None]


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
class PlateauDecision:
    """A scheduler is asked to decide on a figure."""

    figure: Any
