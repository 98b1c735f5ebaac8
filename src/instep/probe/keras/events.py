"""What Keras's adapter tells the session. Values are NumPy arrays. A control may set the fields that say so."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from instep.probe.keras.adapter.replicas import Replica
    from instep.probe.keras.samples import Batch
    from instep.probe.keras.sketches import Arrays
    from instep.records.trace import Step


@dataclass
class BatchSizeNamed:
    """The script asks `fit` or a data set for batches of a size."""

    place: int  # among such calls
    replicas: int  # how many such batches make a global one
    size: int  # a control may set it


@dataclass
class InputGiven:
    """To `fit`, `evaluate` or `predict`."""

    place: int  # among such inputs
    training: bool
    indexed: type | None  # the package's PyDataset, if it is one
    batches: int | None  # that PyDataset's
    data: Any  # a control may set it
    steps: int | None  # and this, if the script has said how many batches make an epoch


@dataclass
class EpochBegins:
    model: Any
    length: int | None
    skipped: range = range(0)  # a control may set it


@dataclass
class BatchRead:
    """The model can be given another."""

    replica: Replica
    own: Batch
    fits: Callable[[Batch], bool]  # the graph's shapes
    served: Batch  # a control may set it


@dataclass
class BatchEvaluated:
    replica: Replica
    batch: Batch


@dataclass
class Predicted:
    """On TensorFlow, a model is called outside training."""

    in_step: bool  # so on a replica's batch
    outputs: Any  # a control may set them


@dataclass
class BuffersSeen:
    """For the first time."""

    replica: Replica
    buffers: Arrays


@dataclass
class Draw:
    """A random operation within a step, as TensorFlow traces or runs it."""

    operation: str  # as a report names it
    numpy_method: str | None  # that draws from the same distribution
    value: Any  # a tensor; a control may set it
    is_matched: bool = False  # and then this


@dataclass
class Crossed:
    """A tensor has entered or left a layer, or its gradient has come back there."""

    replica: Replica
    layer: str
    parent: str | None
    leaves: bool
    place: int  # among the layer's inputs, or its outputs
    is_gradient: bool
    values: Any


@dataclass
class Backward:
    replica: Replica
    loss: float | None
    gradients: Arrays  # the pass's own, if they are observed
    factor: float  # makes the mean over the replicas the global figure, where the framework adds them up
    read: Batch | None  # None if an earlier backward pass has used the batch
    served: Batch | None


@dataclass
class Clipping:
    replica: Replica
    gradients: Arrays
    factor: float


@dataclass
class Update:
    """An optimizer is about to apply the reduced gradients."""

    replica: Replica
    gradients: Arrays
    weights: Arrays


@dataclass
class Updated:
    update: Update
    weights: Arrays
    buffers: Arrays


@dataclass
class StepWritten:
    """In every kind of training."""

    replica: Replica
    record: Step


@dataclass
class StepEnded:
    """After an `Updated`."""

    replica: Replica
    step: int
    weights: Arrays  # those that the optimizer has updated
    assigned: dict[str, Any] = field(default_factory=dict)  # a control may add new values of weights and buffers
