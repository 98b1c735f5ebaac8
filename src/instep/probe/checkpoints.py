"""The checkpoints among a training's files, and what the checks of checkpoints record. Standard library only."""

from __future__ import annotations

import contextlib
import json
import math
import os
import posix
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from instep.records.folders import TrainingFolder

Sketches = dict[str, list[float]]
# By name: a number that the holders of the same piece share, or 0 for a whole tensor, and then the whole's shape.
Places = dict[str, list[int]]

# State that was saved and loaded has the same bits; this leaves room for the sketch's own rounding.
RESTORED = 1e-5
HALVED = 1e-2  # for weights that went through half precision
DETAILED_TURNS = 4  # at a run's start and after each checkpoint, whose tensors are sketched
MOST_FILES = 16  # of the newest, that `reload` opens
MOST_STATES = 4  # of them that hold the model, and are tried
HDF5_MARK = b"\x89HDF\r\n\x1a\n"


@dataclass
class Turn:
    """One call of an optimizer on one rank, in a run of the check `resume`."""

    step: int
    first: bool  # of this optimizer, in this process
    lr: list[float]
    schedulers: list[int]  # how far each has counted
    generators: int  # a fingerprint of the global random state; under Keras, of what the step drew
    inputs: list[int] = field(default_factory=list)  # a fingerprint for each forward pass
    indices: list[int] = field(default_factory=list)  # likewise, of the indices last delivered by a loader
    labels: list[int] = field(default_factory=list)  # of the integer tensors in those batches
    drew: bool = False  # a forward pass drew random numbers
    saved: list[str] = field(default_factory=list)  # checkpoints written since the last turn, the largest first
    # Under Keras's `fit`.
    epochs_left: int = 0  # to this call, with the current one
    into_epoch: int = 0  # steps that its epoch had made, if `saved` was written before that epoch's end
    stops_early: bool = False  # a callback may end it by a metric
    # As the optimizer found them. Only in the first turns of a run, and after each checkpoint.
    weights: Sketches = field(default_factory=dict)
    buffers: Sketches = field(default_factory=dict)
    optimizer: Sketches = field(default_factory=dict)
    places: Places = field(default_factory=dict)  # of those of the weights and the optimizer that have a known one


@dataclass
class Prediction:
    """A model's output for one batch in evaluation mode, in a run of the check `reload`."""

    model: int  # in the order of their first calls
    name: str
    step: int
    weights: list[float] = field(default_factory=list)  # one sketch of all trained tensors
    outputs: list[float] = field(default_factory=list)
    error: str = ""
    # Of a model that was loaded from a checkpoint.
    file: str = ""
    missing: list[str] = field(default_factory=list)
    rounded: bool = False  # the file holds it in lower precision
    wrapped: bool = False  # under the names that DDP or torch.compile gives its tensors
    unbuilt: str = ""  # why Keras could not rebuild the whole model that the file describes


@dataclass
class Part:
    """What one rank holds of a model, in a run of the check `reload`. Its sketches don't depend on the names."""

    model: int  # the stages of a pipeline share one
    name: str
    step: int = 0
    tensors: Sketches = field(default_factory=dict)
    places: Places = field(default_factory=dict)  # of the weights. The other tensors are buffers
    trained: list[str] = field(default_factory=list)
    outputs: list[float] = field(default_factory=list)
    unpredicted: str = ""  # why it has none
    spread: bool = False  # no rank can be asked alone about its model
    linked: bool = False  # activations travel between the ranks
    piped: bool = False
    # Once a checkpoint was loaded into it. What that lacks is as the script has built it.
    file: str = ""
    state: str = ""  # where in the file
    missing: list[str] = field(default_factory=list)
    rounded: bool = False
    wrapped: bool = False
    error: str = ""  # why the file could not be read
    cause: str = ""  # of that, if it is a fault
    unnamed: list[list[float]] = field(default_factory=list)  # whatever in the file has the shape of a tensor

    def agreeing(self, saved: Part) -> set[str]:
        limit = HALVED if self.rounded else RESTORED
        return {name for name, sketch in self.tensors.items() if gap(sketch, saved.tensors.get(name, [])) <= limit}

    @property
    def loaded(self) -> set[str]:
        """The trained tensors that came from the file."""
        return set(self.trained) - set(self.missing)


def gap(one: Sequence[float], other: Sequence[float]) -> float:
    """The distance between two sketches, as a fraction of the larger. Infinite if either is not finite."""
    if len(one) != len(other) or not math.isfinite(distance := math.dist(one, other)):
        return math.inf
    return distance / (max(math.hypot(*one), math.hypot(*other)) or 1.0)


def append(files: TrainingFolder, rank: int, record: Turn | Prediction | Part) -> None:
    with files.data("restart", rank, int(isinstance(record, Part))).open("a", encoding="utf-8") as file:
        file.write(json.dumps(vars(record)) + "\n")


def read(files: TrainingFolder, rank: int, kind: Any) -> list[Any]:
    path = files.data("restart", rank, int(kind is Part))
    return [kind(**json.loads(line)) for line in path.read_text("utf-8").split("\n")[:-1]] if path.exists() else []


def prediction_mark(files: TrainingFolder) -> Path:
    """Exists once instep has called a model that is spread over ranks."""
    return files.message("predicted", 0)


def find(files: TrainingFolder, *, keras: bool = False) -> dict[Path, tuple[int, int]]:
    """Each checkpoint's time and size, the newest last. They are known by content, whoever wrote them and how."""
    found = {}
    for entry in (*walk(files.written), *walk(files.output)):
        with contextlib.suppress(OSError):  # it was removed meanwhile
            if entry.is_file(follow_symlinks=False) and _is_checkpoint(entry.path, keras):
                found[Path(entry.path)] = (entry.stat().st_mtime_ns, entry.stat().st_size)
    return dict(sorted(found.items(), key=lambda item: item[1]))


def walk(folder: Path | str) -> Iterator[os.DirEntry[str]]:
    """Through `posix`: to the functions of `os` in a training, its `written` folder is the whole file system."""
    with contextlib.suppress(FileNotFoundError):
        for entry in list(posix.scandir(folder)):
            yield entry
            if entry.is_dir(follow_symlinks=False):
                yield from walk(entry.path)


def _is_checkpoint(path: str, keras: bool) -> bool:
    with open(path, "rb", opener=posix.open) as file:
        start = file.read(9)
    # TensorFlow writes a checkpoint's index last, and it stands for the data beside it.
    if keras and (start.startswith(HDF5_MARK) or path.endswith(".index")):
        return True
    is_safetensors = start[4:] == b"\0\0\0\0{"
    return is_safetensors or start.startswith((b"PK\3\4", b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5"))


def for_loading(path: str) -> str:
    """The name by which a script loads that file: TensorFlow's formats go by a prefix, or by a folder."""
    return path.removesuffix("/variables/variables.index").removesuffix(".index")


def as_seen(files: TrainingFolder, path: Path) -> str:
    """The path to which the training believes that it wrote."""
    return f"/{path.relative_to(files.written)}" if path.is_relative_to(files.written) else str(path)
