"""The tensors that one rank holds of a model, read and written in place and without a collective."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from instep.library.values import is_instance
from instep.probe.checkpoints import Part, Places
from instep.probe.session import Session
from instep.probe.torch.adapter.models import is_engine, plain_name
from instep.probe.torch.events import Update, Updated
from instep.probe.torch.placements import Shard
from instep.probe.torch.restarts import calls, predictions
from instep.probe.torch.restarts.layout import Layout, place_of
from instep.probe.torch.sketches import Sketcher

_FLAT = "_flat_param"


class Parts:
    """To be made just after an optimizer's step: at other times a model may show gathered weights."""

    def __init__(self, number: int, model: nn.Module, layout: Layout) -> None:
        self.number, self.model, self._layout = number, model, layout
        self.names: dict[str, str] = {}  # of the tensor that each key of a state dict stands for
        self.trained: list[str] = []
        self._weights: dict[str, Callable[[], Shard]] = {}
        self._buffers: dict[str, Callable[[], Shard]] = {}
        layout.models.name_all(model.parameters())
        inner = calls.unwrapped(model.module) if is_engine(model) else model
        for key, tensor in inner.named_parameters(remove_duplicate=False):
            self._add_weights(plain_name(key), tensor)
        for path, owner in inner.named_modules():
            for attribute, _ in owner.named_buffers(recurse=False):
                if attribute not in owner._non_persistent_buffers_set:
                    key = plain_name(f"{path}.{attribute}")
                    self.names[key] = key
                    self._buffers[key] = functools.partial(_buffer, owner, attribute)

    def _add_weights(self, key: str, tensor: torch.Tensor) -> None:
        prefix = (self._layout.models.name_of(tensor) or "").removesuffix(_FLAT)
        for weight in (one.in_the_model for one in self._layout.holdings.of(tensor, key)):
            own_key = key.removesuffix(_FLAT) + weight.name.removeprefix(prefix) if key.endswith(_FLAT) else key
            self.names[own_key] = weight.name
            if weight.name not in self._weights and tensor.requires_grad:
                self.trained.append(weight.name)
            self._weights[weight.name] = weight.values

    def shards(self) -> dict[str, Shard]:
        return {name: values() for name, values in (self._weights | self._buffers).items()}

    def record(self, **fields: Any) -> Part:
        layout, tensors = self._layout, {}
        places: Places = {}
        for name, shard in self.shards().items():
            if shard.local.numel():
                is_weight = name in self._weights
                tensors[name] = sketch_of(shard if is_weight else Shard(shard.local.nan_to_num(0, 0, 0)))
                places |= {name: place_of(shard)} if is_weight else {}
        return Part(
            model=0 if layout.is_piped else self.number,
            name=type(calls.core(self.model)).__name__.removeprefix("FSDP"),
            tensors=tensors,
            places=places,
            trained=[name for name in self.trained if name in tensors],
            linked=layout.is_linked,
            piped=layout.is_piped,
            **fields,
        )

    def obstacle(self) -> str:
        """Why no prediction can be trusted, or made at all, wherever the ranks are."""
        if self._layout.is_piped:
            return "a pipeline's stages can't be called outside of its schedule"
        methods = ("set_extra_state", "_load_from_state_dict", "load_state_dict")
        homes = {getattr(type(part), name).__module__ for part in self.model.modules() for name in methods}
        if any(not home.startswith(("torch.", "deepspeed.")) for home in homes):
            return "it has code of its own for loading, which instep doesn't run on shards"
        return ""

    def is_idle(self) -> bool:
        """A call within FSDP1's `summon_full_params` would break it."""
        return all(part.training_state.name == "IDLE" for part in self._flat_modules())

    def predict(self, batch: Any) -> tuple[list[float], str]:
        """Every rank must call this."""
        outputs, error = predictions.outputs_of(self.model, batch)
        self.drop_gathered()
        return outputs, error or ("" if outputs else "it returns no tensor")

    def drop_gathered(self) -> None:
        """Weights that stay gathered would hide a change to their shards."""
        for part in self._flat_modules():
            if (handle := part._handle) and handle.uses_sharded_strategy and not handle.needs_unshard():
                importlib.import_module("torch.distributed.fsdp._runtime_utils")._reshard(part, handle, True)
        if is_engine(self.model) and self.model.zero_optimization_partition_weights():
            self.model.optimizer.empty_partition_cache()

    def _flat_modules(self) -> Iterator[Any]:
        kind = ("torch.distributed.fsdp", "FullyShardedDataParallel")
        return (part for part in self.model.modules() if is_instance(part, *kind))


class Stepping:
    """Calls back with each expected model, once an optimizer has first changed it."""

    def __init__(self, session: Session, layout: Layout, found: Callable[[int, nn.Module], None]) -> None:
        self._layout, self._found = layout, found
        self._waiting: dict[int, nn.Module] = {}
        self._stepped: set[int] = set()
        session.events.on(Update, self._update)
        session.events.on(Updated, self._updated)

    def expect(self, number: int, model: nn.Module) -> None:
        self._waiting[number] = model

    def _update(self, event: Update) -> None:
        if self._waiting:
            self._stepped |= {id(one.in_the_model.holder) for one in self._layout.weights_of(event.optimizer)}

    def _updated(self, _: Updated) -> None:
        for number, model in list(self._waiting.items()):
            if self._stepped.intersection(map(id, model.parameters())):
                del self._waiting[number]
                self._found(number, model)
        self._stepped = set()


def sketch_of(shard: Shard) -> list[float]:
    sketcher = Sketcher()
    with torch.no_grad(), torch.autocast(shard.local.device.type, enabled=False):
        sketcher.add("", shard)
        return sketcher.values()[""]


def _buffer(owner: nn.Module, attribute: str) -> Shard:
    return Shard.of(getattr(owner, attribute))
