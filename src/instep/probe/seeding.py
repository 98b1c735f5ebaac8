"""The control that seeds a script which sets no seed: seed + rank, as unseeded processes would differ too."""

from __future__ import annotations

import os
import random
from collections.abc import Callable
from typing import Any

from instep.probe.events import RankKnown
from instep.probe.hooks import when_imported, wrap
from instep.probe.session import Session


class Seeding:
    def __init__(self, session: Session) -> None:
        self._seed, self._rank = session.plan.seed, session.recorder.rank
        self._seeders: dict[str, Callable[[int], Any]] = {}  # of the generators that the script has not seeded
        self._process = os.getpid()
        self._generators_made = 0
        self._manage("random", random, "seed")
        when_imported("numpy.random", self._manage_numpy)
        when_imported("torch", lambda torch: self._manage("torch", torch, "manual_seed"))
        when_imported("tensorflow", self._manage_tensorflow)
        session.events.on(RankKnown, self._seed_anew)

    def _manage(self, name: str, module: Any, function: str) -> None:
        """Seeds a generator through the module's function, and notices when the script calls that itself."""

        def seeded_by_the_script(original: Any, *args: Any, **kwargs: Any) -> Any:
            self._seeders.pop(name, None)
            return original(*args, **kwargs)

        self._seeders[name] = getattr(module, function)
        self._seeders[name](self._seed + self._rank)
        wrap(module, function, seeded_by_the_script)

    def _manage_numpy(self, module: Any) -> None:
        def default_rng(original: Any, seed: Any = None) -> Any:
            if seed is None:
                self._generators_made += 1
                seed = [self._seed + self._rank, self._generators_made, module.get_state()[1][0]]
            return original(seed)

        self._manage("numpy", module, "seed")
        wrap(module, "default_rng", default_rng)

    def _manage_tensorflow(self, module: Any) -> None:
        if hasattr(module, "distribute"):  # not a stand-in that only reads event files
            self._manage("tensorflow", module.random, "set_seed")

    def _seed_anew(self, event: RankKnown) -> None:
        """A forked process keeps its parent's generators, as it would anyway."""
        if event.rank != self._rank and os.getpid() == self._process:
            self._rank = event.rank
            for seed in self._seeders.values():
                seed(self._seed + event.rank)
