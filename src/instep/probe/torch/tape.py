"""All that went into one backward pass's loss on one rank, besides the weights. A replay reads it."""

from __future__ import annotations

import pickle
from dataclasses import dataclass, field

import torch

from instep.probe.torch import generators
from instep.records.folders import TrainingFolder


@dataclass
class Operands:
    data: list[torch.Tensor | None]  # None for one that is too large to keep
    numbers: list[float]
    activations: float
    generators: generators.TorchStates | None  # if they have moved since the last operation


@dataclass
class Tape:
    generators: list[generators.States]  # as it began, and as each batch was delivered
    operations: dict[str, Operands] = field(default_factory=dict)  # by `Operation.place`
    reductions: dict[str, list[torch.Tensor]] = field(default_factory=dict)  # by place; a sum is kept as a mean

    def save(self, files: TrainingFolder, rank: int, number: int) -> None:
        files.data("tape", rank, number).write_bytes(pickle.dumps(self, protocol=4))

    @staticmethod
    def load(files: TrainingFolder, rank: int, number: int) -> Tape:
        tape: Tape = pickle.loads(files.data("tape", rank, number).read_bytes())
        return tape
