"""The names of a job's weights, and what its wrappers promise about them."""

from __future__ import annotations

import weakref
import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from instep.library.values import is_instance
from instep.probe.torch.adapter.models import is_engine, walk


class Held(NamedTuple):
    name: str
    tensor: Any
    copies: int  # see `Seen`
    replicas: int  # see `Look`


class Wrappers:
    def __init__(self) -> None:
        self._modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()

    def track(self, module: nn.Module) -> None:
        self._modules[id(module)] = module

    def describe(self, tensors: Iterable[torch.Tensor]) -> list[Held]:
        """Worked out for each look, as a job may wrap, unwrap or grow its model."""
        modules = [module for module in list(self._modules.values()) if "_modules" in vars(module)]
        inner = {id(child) for module in modules for child in module._modules.values()}
        names: dict[int, str] = {}
        promises: dict[int, tuple[int, int]] = {}
        for root in (module for module in modules if id(module) not in inner):
            for path, module in walk(root, "", set()):
                for key, tensor in module._parameters.items():
                    names.setdefault(id(tensor), path + key)
                promises |= _promises_of(module)  # an inner wrapper's replace an outer one's
        held: dict[str, Held] = {}
        for place, tensor in enumerate(tensors):
            name = names.get(id(tensor), f"tensor {place}")
            name += f" ({place})" * (name in held)
            copies, replicas = promises.get(id(tensor), (0, 0))
            held[name] = Held(name, tensor, _on_its_mesh(tensor) if hasattr(tensor, "placements") else copies, replicas)
        return list(held.values())


def _promises_of(module: Any) -> dict[int, tuple[int, int]]:
    """By a weight's id: the marks of the ranks with copies of it, and of those that should bring other samples."""
    if isinstance(module, nn.parallel.DistributedDataParallel):
        group = _mark_of(module.process_group)
        return dict.fromkeys(map(id, module._module_parameters), (group, group))
    if is_engine(module) and not module.pipeline_parallelism:
        group = _mark_of(module.data_parallel_group)
        shared = (tensor for tensor in module.parameters() if getattr(tensor, "allreduce", True))  # not the experts
        return {id(tensor): (0 if hasattr(tensor, "ds_tensor") else group, group) for tensor in shared}
    if is_instance(module, "torch.distributed.fsdp", "FullyShardedDataParallel"):
        originals = [tensor for flat in module.params for tensor in getattr(flat, "_params", None) or ()]
        return dict.fromkeys(map(id, [*module.params, *originals]), (0, _mark_of(module.process_group)))
    if hasattr(module, "_get_fsdp_state"):
        # Of a mesh with more axes, only its names could tell which are for data.
        meshes = {id(tensor): getattr(tensor, "device_mesh", None) for tensor in module.parameters()}
        return {key: (0, _mark(mesh.mesh.tolist())) for key, mesh in meshes.items() if mesh and mesh.ndim == 1}
    return {}


def _on_its_mesh(tensor: Any) -> int:
    """Ranks that differ only along the axes on which a DTensor is replicated."""
    mesh, is_copied = tensor.device_mesh, [placement.is_replicate() for placement in tensor.placements]
    if not any(is_copied) or (place := mesh.get_coordinate()) is None:
        return 0
    holders = mesh.mesh[tuple(slice(None) if copied else at for copied, at in zip(is_copied, place, strict=True))]
    return _mark(holders.flatten().tolist())


def _mark_of(group: Any) -> int:
    return _mark(dist.get_process_group_ranks(group or dist.group.WORLD))


def _mark(ranks: list[int]) -> int:
    return zlib.crc32(repr(sorted(ranks)).encode()) if len(ranks) > 1 else 0
