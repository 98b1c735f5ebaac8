"""The global random generators of Python, NumPy and torch, taken together."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from instep.library.gpus import own_gpu
from instep.probe.torch import fingerprints

TorchStates = list[torch.Tensor]


def marks() -> dict[str, int]:
    """A fingerprint of each generator's state."""
    found = {"random": hash(random.getstate()[1]), "torch": fingerprints.of(torch.get_rng_state())}
    if numpy := sys.modules.get("numpy.random"):
        _, key, position, *_ = numpy.get_state()
        found["numpy.random"] = fingerprints.of(key, position)
    if torch.cuda.is_initialized():
        found["torch on the GPU"] = fingerprints.of(torch.cuda.get_rng_state(own_gpu()))
    return found


def drawn_between(before: dict[str, int], after: dict[str, int]) -> int | None:
    """A fingerprint of the states that were drawn from, or None if no generator moved."""
    used = [mark for name, mark in before.items() if after[name] != mark]
    return fingerprints.of(used) if used else None


def seed(number: int) -> None:
    random.seed(number)
    torch.default_generator.manual_seed(number)
    if numpy := sys.modules.get("numpy.random"):
        numpy.seed(number)


def of_torch() -> TorchStates:
    """On the CPU, and on this rank's GPU if it uses one."""
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state(own_gpu())] if torch.cuda.is_initialized() else [])]


def are_same(ours: TorchStates, theirs: TorchStates) -> bool:
    return len(ours) == len(theirs) and all(map(torch.equal, ours, theirs))


def set_torch(states: TorchStates) -> None:
    for state in states[:1]:
        torch.set_rng_state(state)
    for state in states[1:]:
        torch.cuda.set_rng_state(state, own_gpu())


@dataclass(frozen=True)
class States:
    python: Any
    torch: TorchStates
    numpy: Any

    @classmethod
    def now(cls) -> States:
        numpy = sys.modules.get("numpy.random")
        return cls(random.getstate(), of_torch(), numpy.get_state() if numpy else None)

    def restore(self) -> None:
        random.setstate(self.python)
        set_torch(self.torch)
        if self.numpy is not None and (numpy := sys.modules.get("numpy.random")):
            numpy.set_state(self.numpy)


@contextlib.contextmanager
def borrowed() -> Iterator[None]:
    """Puts the generators back as they were."""
    states = States.now()
    try:
        yield
    finally:
        states.restore()
