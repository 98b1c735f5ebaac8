"""Records which random state each step drew from, and keeps the candidate's draws for the reference."""

from __future__ import annotations

import collections
import pickle
from typing import Any

import torch

from instep.library.gpus import used_gpu
from instep.probe.session import Session
from instep.probe.torch import fingerprints, generators
from instep.probe.torch.adapter.draws import Draws
from instep.probe.torch.clock import on_the_host
from instep.probe.torch.events import Batch, Draw, Forward, UnseenDraw, Updated

_UNLIKE_CHANCE = 8  # distinct values
_MOST_NOISE = 8  # fingerprints per step
_MOST_BYTES, _MOST_BYTES_AT_SET_UP = 256 * 2**20, 2**20


class RandomnessObserver:
    def __init__(self, session: Session, draws: Draws) -> None:
        self._session, self._recorder, self._draws = session, session.recorder, draws
        self._kept: dict[str, list[Any]] = collections.defaultdict(list)  # by the line that drew
        self._steps: dict[str, set[int]] = collections.defaultdict(set)
        self._bytes = 0
        self._noise: list[int] = []
        on = session.events.on
        on(Batch, self._batch)
        on(Forward, self._forward)
        on(Draw, self._draw)
        on(UnseenDraw, lambda event: session.unmatched(f"some use of `{event.generator}` between batch and loss"))
        on(Updated, self._updated)
        session.before_end.append(self._save)

    def _batch(self, event: Batch) -> None:
        if event.batch.randomness is not None:
            self._session.facts.augmentation = True
            self._noise.append(event.batch.randomness)
        if event.batch.random_collation:
            self._session.unmatched("the loader's collate_fn")

    def _forward(self, event: Forward) -> None:
        if event.with_gradients and self._recorder.step.dropout and (marks := self._draws.marks):
            self._noise.append(marks.get("torch on the GPU", marks["torch"]))

    def _draw(self, event: Draw) -> None:
        if event.function.endswith(".multinomial"):
            self._session.facts.samples_choices = True
        if self._recorder.evaluated and not torch.is_grad_enabled():
            self._session.facts.random_evaluation = True
        if not self._session.plan.is_reference:
            self._keep(event.site, event.value, event.bounds)
        if not self._session.plan.is_reference and self._session.is_fingerprinting():  # it reads from the device
            self._note_noise(event.value, event.before)

    def _updated(self, _: Updated) -> None:
        noise, self._noise = self._noise, []
        if self._session.is_fingerprinting():
            self._recorder.step.noise = noise[:_MOST_NOISE]

    def _keep(self, site: str, value: Any, bounds: tuple[int, ...]) -> None:
        size = getattr(value, "nbytes", 8) + 200
        if not self._draws.training and (size > _MOST_BYTES_AT_SET_UP or len(self._kept[site]) > 64):
            return
        self._bytes += size
        if self._bytes > _MOST_BYTES:
            self._session.unmatched(site)
            return
        copy = None
        if self._session.plan.is_followed:
            copy = on_the_host(value.detach()) if isinstance(value, torch.Tensor) else pickle.loads(pickle.dumps(value))
        self._kept[site].append((copy, bounds))
        self._steps[site].add(self._recorder.steps)

    def _note_noise(self, value: Any, before: dict[str, int] | None) -> None:
        """A few coin tosses can agree by chance, so the generator's state stands for them where it is known."""
        after = self._draws.marks
        if not (before and after and len(getattr(value, "shape", ())) > 1 and len(value) == self._draws.rows):
            return
        if (state := generators.drawn_between(before, after)) is not None:
            self._noise.append(state)
        elif len(set(value.reshape(-1)[:64].tolist())) >= _UNLIKE_CHANCE:
            self._noise.append(fingerprints.of(value))

    def _save(self) -> None:
        total = self._recorder.steps
        # Only what recurs belongs to the steps; the rest made the data or the model.
        sites = [site for site, steps in self._steps.items() if len(steps) >= max(total / 2, min(2, total))]
        if sites and total:
            self._session.facts.draws = tuple(sites)
            if self._session.plan.gpu and (gpu := used_gpu()) is not None:
                torch.cuda.synchronize(gpu)  # for the last copies
            kept = pickle.dumps({site: self._kept[site] for site in sites}, protocol=4)
            self._session.files.data("draws", self._recorder.rank, 0).write_bytes(kept)
