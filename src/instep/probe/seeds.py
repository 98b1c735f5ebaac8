"""Seeds for a script that sets none: seed + rank, as unseeded processes would differ too."""

from __future__ import annotations

import os
import random
from collections.abc import Callable
from typing import Any

from instep.probe.hooks import when_imported, wrap
from instep.records.plan import Plan

_seeders: dict[str, Callable[[int], Any]] = {}  # of the generators that the script has not seeded
_process = os.getpid()
_seed = 0
_rank = 0


def install(plan: Plan) -> None:
    global _seed, _rank
    _seed, _rank = plan.seed, int(os.environ.get("RANK", 0))
    manage("random", random, "seed")
    when_imported("numpy.random", _manage_numpy)


def manage(name: str, module: Any, function: str) -> None:
    """Seeds a generator through the module's function, and notices when the script calls that itself."""

    def seeded_by_the_script(original: Any, *args: Any, **kwargs: Any) -> Any:
        _seeders.pop(name, None)
        return original(*args, **kwargs)

    _seeders[name] = getattr(module, function)
    _seeders[name](_seed + _rank)
    wrap(module, function, seeded_by_the_script)


def become_rank(rank: int) -> None:
    """For a process that learns its rank late. A forked one keeps its parent's generators, as it would anyway."""
    global _rank
    if rank != _rank and os.getpid() == _process:
        _rank = rank
        for seed in _seeders.values():
            seed(_seed + rank)


def _manage_numpy(module: Any) -> None:
    manage("numpy", module, "seed")
    made = 0

    def default_rng(original: Any, seed: Any = None) -> Any:
        nonlocal made
        if seed is None:
            made += 1
            seed = [_seed + _rank, made, module.get_state()[1][0]]
        return original(seed)

    wrap(module, "default_rng", default_rng)
