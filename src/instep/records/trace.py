"""The record that probes write and checks read: JSON Lines, one file per rank. Standard library only.

A tensor is stored as a linear sketch: its elements times seeded signs, summed into `BUCKETS` numbers. The distance
between two sketches estimates the distance between the tensors, and the sketches of shards add up to the whole's.
"""

from __future__ import annotations

import base64
import json
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any, Literal, get_args

from instep.errors import InputError
from instep.records.facts import Applied, Facts

FORMAT = 2
BUCKETS = 64
PART_GROUPS = 4  # a whole-model sketch is this many sketches end to end; see `part_group`

NO_LOADER = ""  # the loader of a Pass that lists what a model saw in an evaluation

PLATEAU = "plateau"  # the source of a Logged value that a scheduler was asked to decide on

# The steps at which a schedule is read beyond the budget: each a tenth later than the last, up to ten million.
SCHEDULE_STEPS = tuple(round(10 * 1.1**power) for power in range(146))

# How like a rank's step its replay was. "scaled": but for numbers that differ by the rank count. "loose": the script
# ran other operations, or data got in that wasn't replaced. "unlike": it differs in what can't be replaced.
# "repeated": under Keras, the rank's batch stood in for every rank's, to fill a global batch.
Likeness = Literal["exact", "scaled", "repeated", "loose", "unlike"]

Act = Literal[
    "calls-the-model", "reads-a-batch", "makes-the-loader", "starts-the-backward-pass", "clips", "updates", "logs"
]

Sketch = str  # base64 of little-endian float32

EndReason = Literal["budget", "exit", "error"]  # stopped by the probe, ended by itself, or by an uncaught exception


class Phase(str, Enum):
    DATA = "data"
    FORWARD = "forward"
    BACKWARD = "backward"
    COMMUNICATION = "communication"  # as far as the rank waits for it
    OPTIMIZER = "optimizer"
    BETWEEN_STEPS = "between steps"
    DATA_AND_FORWARD = "data and forward"  # where the model's call is compiled with what precedes it
    BACKWARD_AND_COMMUNICATION = "backward with communication"  # under Keras on torch
    IN_GRAPH = "forward to optimizer"  # which TensorFlow runs in an order of its own


def pack(values: Sequence[float]) -> Sketch:
    return base64.b64encode(struct.pack(f"<{len(values)}f", *values)).decode()


def unpacked(sketch: Sketch) -> list[float]:
    return [value for (value,) in struct.iter_unpack("<f", base64.b64decode(sketch))]


def part_group(name: str) -> int:
    """The section of a whole-model sketch into which the named tensor's sketch is added."""
    return sum(name.encode()) % PART_GROUPS


@dataclass
class Header:
    rank: int
    world: int
    framework: str  # "torch", "keras" or "tf_keras"
    device: str  # "cpu", or the GPU's name
    backend: str  # "gloo", "nccl", a Keras strategy's name, or "" for a lone process
    versions: dict[str, str]
    format: int = FORMAT

    @property
    def is_keras(self) -> bool:
        return self.framework != "torch"


@dataclass
class Step:
    """One call of an optimizer on one rank. Optimizers that take turns share a step number."""

    step: int
    time: float  # seconds on a monotonic clock, at the step's end
    epoch: int = 0
    samples: int = 0  # on this rank
    backwards: int = 0  # backward passes that went into the step
    loss: float | None = None  # their losses' sum. The mean over the ranks is the global loss
    lr: list[float] = field(default_factory=list)
    # Fingerprints, one per sample. A full run has them for its first steps only.
    fetched: list[int] = field(default_factory=list)  # as the loader read them
    inputs: list[list[int]] = field(default_factory=list)  # as the model saw them, a list per forward pass
    content: float = 0.0  # the sum of the data's absolute values, for where rounding changes a fingerprint
    elements: int = 0  # a sum of hashes over the model's first input, however that is cut
    advances: int = 0  # of the learning rate's schedulers, before this step
    # For the speed gate.
    phases: dict[str, float] = field(default_factory=dict)  # seconds since the record before, by `Phase`
    shift: int = 0  # how often the rank has rested for the other side
    rest: float = 0.0  # the seconds of such a rest, if it came since the record before
    unrest: float = 0.0  # the cores that the rank's other threads still kept busy at its end
    # The rest is recorded by the step check alone, by tensor name.
    optimizer: str = ""
    settings: dict[str, list[float]] = field(default_factory=dict)  # the optimizer's other numbers
    shapes: dict[str, list[int]] = field(default_factory=dict)  # of the tensors first seen in this step
    # Those of them of which a rank holds only a part, each with a number that it shares with the holders of copies.
    pieces: dict[str, int] = field(default_factory=dict)
    start: dict[str, Sketch] = field(default_factory=dict)  # their initial values
    gradient: dict[str, Sketch] = field(default_factory=dict)  # as the optimizer got it
    before_clipping: dict[str, Sketch] = field(default_factory=dict)  # present if clipping changed it
    # The update times the gradient, element by element: Adam blows a gradient that is all rounding up to full size.
    update: dict[str, Sketch] = field(default_factory=dict)
    size: dict[str, float] = field(default_factory=dict)  # RMS of the weights, which bounds an update's precision
    buffer: dict[str, Sketch] = field(default_factory=dict)  # after the step
    moved: dict[str, Sketch] = field(default_factory=dict)  # weights that the script changed since the last step
    unheld: list[str] = field(default_factory=list)  # tensors with a gradient that no optimizer holds
    stale: int = 0  # tensors that the optimizer holds and the model doesn't
    parts: list[Sketch] = field(default_factory=list)  # each backward pass's own gradient, as a whole-model sketch
    own: dict[str, Sketch] = field(default_factory=dict)  # this rank's gradients, before they are reduced
    divisors: list[float] = field(default_factory=list)  # of the terms of the training's first loss
    means: dict[str, list[float]] = field(default_factory=dict)  # in the loss, by place: the count, and the weight
    shared: int = 0  # a fingerprint of the activations that the rank gave others, in the first steps
    strips: dict[str, list[int]] = field(default_factory=dict)  # the lengths of a fused weight's parts
    collectives: int = 0  # that the script called between a batch and its backward pass
    answered: int = 0  # those of them for which a replay got the ranks' result
    likeness: Likeness = "exact"  # in a replay
    replaced: bool = False  # the script made other data than the rank had, in a replay
    clean_inputs: list[int] = field(default_factory=list)  # fingerprints of whole batches, before noise was mixed in
    dropout: list[float] = field(default_factory=list)  # the rates that were asked for
    noise: list[int] = field(default_factory=list)  # fingerprints of the random state that draws came from


@dataclass
class Logged:
    """A value that the script sent to a logger."""

    name: str
    value: float
    step: int  # optimizer steps finished by then
    source: str  # "tensorboard", "wandb", "lightning", "keras", ...
    label: float | None = None  # the step or epoch under which the script logged it
    epoch: int = 0
    evaluated: bool = False  # an evaluation ran since the last training step
    collectives: int = 0  # collective calls since that evaluation began


@dataclass
class Pass:
    """One iteration over a data loader: an epoch of training or an evaluation."""

    number: int  # in order of starting, on this rank
    loader: str  # the same on every rank, and for every pass of one loader
    site: str = ""  # where the loader was made
    dataset_size: int | None = None  # None for a stream
    dataset_mark: int | None = None  # equal on ranks that hold the same data set
    whole_mark: int | None = None  # the same of the data set that this one is a subset of
    batch_size: int | None = None
    shuffled: bool = False
    training: bool = False
    finished: bool = False
    first_step: int = 0
    whole_samples: int | None = None  # how many samples the script's own epoch has on this rank
    length: int | None = None  # in batches, as the script was told
    dropped: int = 0  # batches left out of its middle, to shorten it
    fingerprints: list[list[int]] = field(default_factory=list)  # a list per batch delivered
    model_rows: int | None = None  # rows that the model saw of the first batch, which a script may slice
    batches: int = 0  # delivered
    whole_batches: bool = False  # the data set makes its batches itself


@dataclass
class Schedule:
    """The rates that a scheduler would give at `SCHEDULE_STEPS`, for as long as it gives any."""

    rates: list[float] = field(default_factory=list)


@dataclass
class Used:
    """A call of a model with weights that no optimizer holds."""

    model: str
    step: int  # optimizer steps finished by then
    changed: dict[str, list[float]] = field(default_factory=dict)  # a glance at each: at the first step, and now


@dataclass
class Called:
    """The script's line that first did something, to show with a finding about that."""

    act: Act
    name: str  # of the figure or the loader
    file: str
    line: int


@dataclass
class Computed:
    """In a baseline: the first step's operations, as records/computation.py has them."""

    computation: dict[str, Any]


@dataclass
class Fact:
    """How a file holds a field of `Facts`. A later line replaces an earlier one."""

    name: str
    value: Any


@dataclass
class End:
    reason: EndReason
    time: float  # wall clock
    message: str = ""  # the traceback
    peak_memory: int | None = None  # bytes, on the device
    resident: int = 0  # the peak on the host
    share_of_gpu: float = 0.0  # of its memory, that the rank held at most


Record = Header | Step | Logged | Pass | Schedule | Used | Called | Computed | Fact | End
_KINDS: dict[str, type[Record]] = {kind.__name__.lower(): kind for kind in get_args(Record)}


def to_line(record: Record) -> str:
    kept = {name: value for name, value in vars(record).items() if name == "value" or value not in ([], {})}
    return json.dumps({"kind": type(record).__name__.lower(), **kept}, separators=(",", ":")) + "\n"


@dataclass
class RankTrace:
    header: Header
    steps: list[Step] = field(default_factory=list)
    logged: list[Logged] = field(default_factory=list)
    passes: list[Pass] = field(default_factory=list)
    facts: Facts = field(default_factory=Facts)
    end: End | None = None
    schedules: list[Schedule] = field(default_factory=list)
    used: list[Used] = field(default_factory=list)
    called: list[Called] = field(default_factory=list)
    computed: Computed | None = None

    def records(self) -> list[Record]:
        """What a stored file of this trace holds. It leaves out `called`, whose paths are one machine's."""
        facts = [Fact(name, value) for name, value in vars(self.facts).items() if value]
        seen: list[Record] = [*self.passes, *self.steps, *self.logged, *self.schedules, *self.used]
        return [self.header, *facts, *seen, *filter(None, [self.computed, self.end])]


# A stored trace may hold these flags as the list of what they are true of.
_LISTED_IN = {"batchnorm": "batchnorm_layers", "instancenorm": "instancenorm_buffers"}


def _read_fact(facts: Facts, name: str, value: Any) -> None:
    if isinstance(value, list):
        value = tuple(tuple(item) if isinstance(item, list) else item for item in value)
        if name in _LISTED_IN:
            setattr(facts, name, bool(value))
            name = _LISTED_IN[name]
    setattr(facts, name, tuple(map(Applied, value)) if name == "controls" else value)


def read_rank(path: Path) -> RankTrace | None:
    """Reads a rank's file, up to the last whole line: its writer may have been killed. None if it has no header."""
    trace: RankTrace | None = None
    passes: dict[int, Pass] = {}
    with path.open(encoding="utf-8") as lines:
        for line in lines:
            if not line.endswith("\n"):
                break
            fields = json.loads(line)
            kind = fields.pop("kind")
            if kind == "header" and fields["format"] > FORMAT:
                raise InputError(f"{path} is a trace of format {fields['format']}. Upgrade instep to read it.")
            if "sharded" in fields and trace:  # in format 1, the sketches of all ranks add up to the whole's
                fields["pieces"] = dict.fromkeys(fields.pop("sharded"), trace.header.rank)
            record = _KINDS[kind](**fields)
            if isinstance(record, Header):
                trace = trace or RankTrace(record)
                trace.header = record
            elif trace is None:
                continue
            elif isinstance(record, Step):
                trace.steps.append(record)
            elif isinstance(record, Logged):
                trace.logged.append(record)
            elif isinstance(record, Pass):
                passes[record.number] = record
            elif isinstance(record, Schedule):
                trace.schedules.append(record)
            elif isinstance(record, Used):
                trace.used.append(record)
            elif isinstance(record, Called):
                trace.called.append(record)
            elif isinstance(record, Computed):
                trace.computed = record
            elif isinstance(record, Fact):
                _read_fact(trace.facts, record.name, record.value)
            else:
                trace.end = record
    if trace:
        trace.passes = [passes[number] for number in sorted(passes)]
    return trace
