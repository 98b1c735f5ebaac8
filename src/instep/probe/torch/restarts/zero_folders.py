"""Reads a folder of DeepSpeed's ZeRO, which takes the trained weights from the optimizer's file of each rank."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from instep.probe.torch.restarts.stored import Box, Incomplete, Stored, Unknown, mapped

_NAME = re.compile(r"(?:bf16_)?(?:zero_pp_rank_(\d+)_)?mp_rank_(\d+)_(?:model|optim)_states\.pt")


def first_file(path: Path) -> Path:
    """The one that stands for its checkpoint. Any other file stands for itself."""
    return min(_files(path, "model").values() or _files(path, "optim").values(), default=path)


def is_partitioned(path: Path) -> bool:
    """Under stages 1 and 2, the model's file is a checkpoint by itself once the optimizer's are all removed."""
    return bool(_files(path, "optim")) or (bool(_files(path, "model")) and path.name.startswith("zero_pp_rank_"))


def load(path: Path) -> dict[str, Any]:
    models = {rank: mapped(file) for rank, file in _files(path, "model").items()}
    optimizers = {rank: mapped(file)["optimizer_state_dict"] for rank, file in _files(path, "optim").items()}
    _require(models, 1, "model")
    world, shapes = models[0]["dp_world_size"], models[0].get("param_shapes")
    for counts in (one.get("partition_count") for one in optimizers.values()):
        if not shapes or set(counts if isinstance(counts, list) else [counts]) != {world}:
            raise Unknown("its weights are not all partitioned over the same ranks")
    _require(optimizers, world, "optimizer")
    ranks, aliases = [optimizers[rank] for rank in range(world)], models[0].get("shared_params") or ()
    state = {name: value for name, value in models[0]["module"].items() if name not in aliases}
    if all("fp32_flat_groups" in one for one in ranks):
        _require(models, world, "model")
        for name, shape in (models[0].get("frozen_param_shapes") or {}).items():
            state[name] = _joined([models[rank]["frozen_param_fragments"][name] for rank in range(world)], shape)
        return state | dict(_of_stage_3(ranks, shapes))
    if not all("single_partition_of_fp32_groups" in one and one.get("param_slice_mappings") for one in ranks):
        raise Unknown("its optimizer's files don't say where the weights lie")
    return state | dict(_of_stages_1_and_2(ranks, shapes))


def _files(path: Path, kind: str) -> dict[int, Path]:
    """By data-parallel rank: those that hold the same part of the model as that one."""
    if not (own := _NAME.fullmatch(path.name)):
        return {}
    named = ((file, _NAME.fullmatch(file.name)) for file in path.parent.glob(f"*mp_rank_{own[2]}_{kind}_states.pt"))
    return {int(match[1] or 0): file for file, match in named if match}


def _require(files: dict[int, Any], world: int, kind: str) -> None:
    if lost := [rank for rank in range(world) if rank not in files]:
        raise Incomplete(f"the {kind}'s file of rank {lost[0]} is missing")


def _of_stages_1_and_2(ranks: list[Any], shapes: list[dict[str, Any]]) -> Iterator[tuple[str, Stored]]:
    for number, group in enumerate(shapes):
        held = [(one["single_partition_of_fp32_groups"][number], one["param_slice_mappings"][number]) for one in ranks]
        for name, shape in group.items():
            yield name, _joined([flat[at[name].start :][: at[name].numel] for flat, at in held if name in at], shape)


def _of_stage_3(ranks: list[Any], shapes: list[dict[str, Any]]) -> Iterator[tuple[str, Stored]]:
    for number, group in enumerate(shapes):
        start = 0
        for name, shape in group.items():
            size = -(-math.prod(shape) // len(ranks))
            yield name, _joined([one["fp32_flat_groups"][number][start : start + size] for one in ranks], shape)
            start += size


def _joined(ranges: list[torch.Tensor], shape: Any) -> Stored:
    if sum(one.numel() for one in ranges) < math.prod(shape):
        raise Incomplete("the ranks' files don't add up to the weights")
    return Stored(torch.Size(shape), ranges[0].itemsize, functools.partial(_read, ranges, shape))


def _read(ranges: list[torch.Tensor], shape: Any, box: Box) -> torch.Tensor:
    return torch.cat([one.detach().reshape(-1) for one in ranges])[: math.prod(shape)].view(shape)[box]
