"""Seeds for a script that sets none: seed + rank, as unseeded processes would differ too."""

from __future__ import annotations

import os
import random
from collections.abc import Callable
from typing import Any

from instep.probe.hooks import when_imported, wrap
from instep.probe.plan import Plan

_seeders: dict[str, Callable[[int], Any]] = {}
_ours: dict[str, Callable[[], bool]] = {}
_seed = 0
_rank = 0


def install(plan: Plan) -> None:
    global _seed, _rank
    _seed, _rank = plan.seed, int(os.environ.get("RANK", 0))
    manage("random", random.seed, random.getstate)
    when_imported("numpy.random", _manage_numpy)


def manage(name: str, seed: Callable[[int], Any], state: Callable[[], Any]) -> None:
    seed(_seed + _rank)
    initial = state()
    _seeders[name], _ours[name] = seed, lambda: state() == initial


def become_rank(rank: int) -> None:
    """For a process that learns its rank late. Generators that the script has seeded since are left alone."""
    global _rank
    if rank != _rank:
        _rank = rank
        for name, seed in _seeders.items():
            if _ours[name]():
                seed(_seed + rank)


def _manage_numpy(module: Any) -> None:
    manage("numpy", module.seed, lambda: module.get_state()[1].tobytes())
    made = 0

    def default_rng(original: Any, seed: Any = None) -> Any:
        nonlocal made
        if seed is None:
            made += 1
            seed = [_seed + _rank, made, module.get_state()[1][0]]
        return original(seed)

    wrap(module, "default_rng", default_rng)
