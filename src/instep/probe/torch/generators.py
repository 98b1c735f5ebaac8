"""The global random generators of Python, NumPy and torch, taken together."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Iterator

import torch

from instep.probe.torch import fingerprints


def marks() -> dict[str, int]:
    """A fingerprint of each generator's state."""
    found = {"random": hash(random.getstate()[1]), "torch": fingerprints.of(torch.get_rng_state())}
    if numpy := sys.modules.get("numpy.random"):
        _, key, position, *_ = numpy.get_state()
        found["numpy.random"] = fingerprints.of(key, position)
    if torch.cuda.is_initialized():
        found["torch on the GPU"] = fingerprints.of(torch.cuda.get_rng_state())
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


@contextlib.contextmanager
def borrowed() -> Iterator[None]:
    """Puts the generators back as they were."""
    numpy = sys.modules.get("numpy.random")
    states = random.getstate(), torch.get_rng_state(), numpy.get_state() if numpy else None
    try:
        yield
    finally:
        random.setstate(states[0])
        torch.set_rng_state(states[1])
        if numpy:
            numpy.set_state(states[2])
