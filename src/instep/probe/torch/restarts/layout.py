"""How the training is spread over its ranks, as far as this rank can see."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist
from torch import nn

from instep.library.models import are_sharded
from instep.probe.hooks import wrap
from instep.probe.session import Session
from instep.probe.torch.adapter.holdings import Holdings, Weight
from instep.probe.torch.adapter.models import Models
from instep.probe.torch.placements import Shard


class Layout:
    def __init__(self, session: Session, models: Models, holdings: Holdings) -> None:
        self.models, self.holdings = models, holdings
        self._facts, self._recorder = session.facts, session.recorder
        self._is_fed = False
        if dist.is_available():
            wrap(dist.ProcessGroup, "recv", self._receive)

    def _receive(self, original: Any, group: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        """Only the senders of a hand-written pipeline have it among their facts."""
        if not self._recorder.steps and tensors[0].is_floating_point() and tensors[0].dim() > 1:
            self._is_fed = True
        return original(group, tensors, *args, **kwargs)

    @property
    def is_piped(self) -> bool:
        return self._facts.pipelined or self._is_fed

    @property
    def is_linked(self) -> bool:
        return self.is_piped or bool(self._facts.links)

    def is_spread(self, called: list[nn.Module]) -> bool:
        """Whether a call of these models may need other ranks, or their checkpoint other ranks' files."""
        on_a_mesh = any(hasattr(tensor, "placements") for model in called for tensor in model.parameters())
        return self.is_linked or bool(self._facts.engine) or on_a_mesh or are_sharded(called)

    def weights_of(self, optimizer: Any) -> list[Weight]:
        held = [tensor for group in optimizer.param_groups for tensor in group["params"]]
        self.models.name_all(held)
        return [
            weight for place, tensor in enumerate(held) for weight in self.holdings.of(tensor, f"parameter {place}")
        ]


def place_of(shard: Shard) -> list[int]:
    return [shard.piece or 0, *shard.shape]
