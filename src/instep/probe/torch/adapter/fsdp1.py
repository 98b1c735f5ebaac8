"""FSDP1, which lays a module's weights end to end in one flat tensor, and gives each rank a range of that."""

from __future__ import annotations

import functools
from typing import Any

import torch

from instep.probe.hooks import wrap_once_imported
from instep.probe.session import Session
from instep.probe.torch.adapter.holdings import Holdings, Weight
from instep.probe.torch.adapter.models import Models, plain_name
from instep.probe.torch.events import Clipping
from instep.probe.torch.placements import Placement

_MODULE = "torch.distributed.fsdp"


class Fsdp1:
    def __init__(self, session: Session, models: Models, holdings: Holdings) -> None:
        self._session, self._models, self._holdings = session, models, holdings
        self._handles: dict[int, tuple[Any, int | None]] = {}  # by the id of a flat tensor, or of one of its originals
        holdings.unpackers.append(self._unpack)
        wrap_once_imported(f"{_MODULE}._flat_param:FlatParamHandle.shard", self._shard)
        wrap_once_imported(f"{_MODULE}:FullyShardedDataParallel.clip_grad_norm_", self._clip)

    def _shard(self, original: Any, handle: Any) -> None:
        original(handle)
        self._session.facts.engine = "FSDP1"
        if handle._fsdp_extension is not None:
            self._session.unsupported("FSDP1 around DTensors (FSDP2's fully_shard is supported there)")
        originals = {id(tensor): (handle, place) for place, tensor in enumerate(handle.flat_param._params or ())}
        self._handles |= {id(handle.flat_param): (handle, None), **originals}

    def _clip(self, original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        self._session.events.send(Clipping(list(model.parameters())))
        return original(model, *args, **kwargs)

    def _unpack(self, tensor: torch.Tensor) -> list[Weight] | None:
        if id(tensor) not in self._handles or not (name := self._models.name_of(tensor)):
            return None
        handle, place = self._handles[id(tensor)]
        if place is not None:
            return [self._weight(name, tensor, handle, place)]
        paths = map(plain_name, handle.flat_param._fqns)
        prefix = name.removesuffix("_flat_param")
        return [self._weight(prefix + path, tensor, handle, place) for place, path in enumerate(paths)]

    def _weight(self, name: str, holder: torch.Tensor, handle: Any, place: int) -> Weight:
        flat = handle.flat_param
        part = flat._shard_param_infos[place]
        span = slice(part.offset_in_shard, part.offset_in_shard + part.numel_in_shard) if part.in_shard else slice(0)
        groups = (handle.process_group,) * handle.uses_sharded_strategy
        placement = Placement.flat(flat._shapes[place], part.intra_param_start_idx or 0, groups)
        memory = functools.partial(_local_shard, flat, span)
        return self._holdings.weight(name, holder, placement, span if holder is flat else None, memory)


def _local_shard(flat: Any, span: slice) -> torch.Tensor:
    """After a forward pass, the flat tensor itself may still stand for the whole."""
    return getattr(flat, "_local_shard", flat.data)[span]
