"""Records each backward pass's own gradient, before it is added to others or reduced, as a whole-model sketch."""

from __future__ import annotations

import functools

import torch
from torch import nn

from instep.probe.session import Session
from instep.probe.torch.adapter.models import Models
from instep.probe.torch.adapter.weights import Weights
from instep.probe.torch.events import Backward, BackwardEnded, TrainedForward
from instep.probe.torch.sketches import Sketcher
from instep.records.trace import BUCKETS, PART_GROUPS, pack, part_group


class BackwardObserver:
    def __init__(self, session: Session, models: Models, weights: Weights) -> None:
        self._recorder, self._models = session.recorder, models
        self._hooked: set[int] = set()
        self._part: Sketcher | None = None
        weights.follow()
        session.events.on(TrainedForward, self._hook_tensors)
        session.events.on(Backward, self._begin)
        session.events.on(BackwardEnded, self._end)

    def _hook_tensors(self, _: TrainedForward) -> None:
        for name, tensor in self._models.parameters().items():
            if tensor.requires_grad and id(tensor) not in self._hooked and not nn.parameter.is_lazy(tensor):
                self._hooked.add(id(tensor))
                tensor.register_hook(functools.partial(self._add, name))

    def _begin(self, _: Backward) -> None:
        self._part = Sketcher()

    def _add(self, name: str, gradient: torch.Tensor | None) -> None:
        if self._part is not None and gradient is not None:
            self._part.add(name, gradient, into=str(part_group(name)))

    def _end(self, _: BackwardEnded) -> None:
        if self._part is not None and (sums := self._part.values()):
            sections = (sums.get(str(section), [0.0] * BUCKETS) for section in range(PART_GROUPS))
            self._recorder.step.parts.append(pack([value for section in sections for value in section]))
        self._part = None
