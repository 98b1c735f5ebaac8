"""Which part of which of the model's weights a tensor holds. A flat buffer holds parts of several."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import nn

from instep.probe.session import Session
from instep.probe.torch.adapter.models import Models
from instep.probe.torch.placements import Placement, Shard, placement_of
from instep.records.plan import Placed


@dataclass(frozen=True, eq=False)
class Weight:
    """This rank's part of one, which may be empty."""

    name: str
    holder: Any  # the tensor that the model or the optimizer has
    placement: Placement | None = None
    span: slice | None = None  # of the flat holder
    memory: Callable[[], torch.Tensor] | None = None  # of the part, where the holder doesn't always show it
    copy: Weight | None = None  # that the model computes with, which an engine sets from this one after each step

    @property
    def in_the_model(self) -> Weight:
        return self.copy or self

    def values(self) -> Shard:
        """Writing to them changes the weight, and autograd doesn't notice."""
        return Shard(self.memory(), self.placement) if self.memory else self.part_of(self.holder.data)

    def every_copy(self) -> list[Shard]:
        return [weight.values() for weight in (self, self.copy) if weight]

    def gradient(self) -> Shard | None:
        """Every rank that holds a part must ask: a DTensor's may have yet to be added up."""
        if (gradient := self.holder.grad) is None:
            return None
        if (placements := getattr(self.holder, "placements", None)) != getattr(gradient, "placements", None):
            gradient = gradient.redistribute(placements=placements)
        return self.part_of(gradient)

    def part_of(self, tensor: torch.Tensor) -> Shard:
        """For a tensor that is laid out as the holder is."""
        local = Shard.of(tensor).local
        return Shard(local if self.span is None else local.view(-1)[self.span], self.placement)


class Holdings:
    def __init__(self, session: Session, models: Models) -> None:
        self._session, self._models = session, models
        # Each knows one library's flat buffers, and answers None for any other tensor.
        self.unpackers: list[Callable[[torch.Tensor], list[Weight] | None]] = []

    def of(self, tensor: torch.Tensor, unnamed: str | None = None) -> list[Weight]:
        """Nothing for a tensor that belongs to no model, unless it is given a name."""
        weights = next((found for unpack in self.unpackers if (found := unpack(tensor)) is not None), None)
        if weights is None:
            name = self._models.name_of(tensor) or unnamed
            if not name or nn.parameter.is_lazy(tensor):
                return []
            weights = [self.weight(name, tensor, placement_of(tensor))]
        return weights

    def weight(
        self,
        name: str,
        holder: Any,
        placement: Placement | None,
        span: slice | None = None,
        memory: Callable[[], torch.Tensor] | None = None,
    ) -> Weight:
        """What the script takes for a whole weight may be a part that it has cut by hand."""
        if (placed := self._cuts.get(name)) and placed.strips:
            strips = tuple((start, end) for start, end in placed.strips)
            placement = (placement or Placement.flat(holder.shape)).within(placed.shape, placed.axis, strips)
        return Weight(name, holder, placement, span, memory)

    @cached_property
    def _cuts(self) -> dict[str, Placed]:
        return {placed.name: placed for placed in self._session.placements.values()}

    def all(self) -> dict[str, Weight]:
        """Of the models that have names so far."""
        return {weight.name: weight for tensor in self._models.parameters().values() for weight in self.of(tensor)}
