"""Joins the files that ranks have written of their own shards, where those say which part of a whole they are."""

from __future__ import annotations

import contextlib
import functools
import importlib
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from instep.probe.torch.placements import is_sharded
from instep.probe.torch.restarts.stored import Box, Incomplete, Stored, Unknown

Content = dict[str, Any]


class _Chunks(NamedTuple):
    shape: torch.Size  # the whole's
    by_corner: dict[tuple[int, ...], torch.Tensor]


@contextlib.contextmanager
def of_any_rank() -> Iterator[None]:
    """A ShardedTensor otherwise refuses to be unpickled by another rank than its own."""
    kind = importlib.import_module("torch.distributed._shard.sharded_tensor").ShardedTensor
    own, kind.__setstate__ = kind.__setstate__, _take_shards
    try:
        yield
    finally:
        kind.__setstate__ = own


def _take_shards(tensor: Any, state: tuple[Any, ...]) -> None:
    tensor._local_shards, tensor._metadata = state[:2]


def joined(files: dict[str, Content], *, are_all: bool) -> dict[str, Content]:
    """Each set of such files as one, under the name of its first. Other files stay as they are."""
    chunks = {file: found for file, content in files.items() if (found := _chunks_in(content))}
    # With files that were not opened, or are named in another way, a shard might only seem to be missing.
    lack = Incomplete if are_all and len({re.sub(r"\d+", "0", file) for file in chunks}) == 1 else Unknown
    result = {}
    for file, content in files.items():
        if file not in chunks:
            result[file] = content
        elif (first := min(members := _set_of(file, chunks))) not in result:
            result[first] = dict(files[first])
            for key, (shape, _) in chunks[first].items():
                held = (chunks[member][key].by_corner for member in members if key in chunks[member])
                if by_corner := {corner: tensor for each in held for corner, tensor in each.items()}:
                    read = functools.partial(_read, by_corner, lack(f"only some shards of {key} are in a file"))
                    result[first][key] = Stored(shape, next(iter(by_corner.values())).itemsize, read)
    return result


def _set_of(file: str, chunks: dict[str, dict[str, _Chunks]]) -> list[str]:
    """A number in a file's name is a rank's if other shards come with another, and else it is a step's."""

    def differing(other: str) -> set[int]:
        ours, theirs = re.findall(r"\d+", file), re.findall(r"\d+", other)
        return {place for place, number in enumerate(ours) if number != theirs[place]}

    def corners(name: str) -> list[list[tuple[int, ...]]]:
        return [list(each.by_corner) for each in chunks[name].values()]

    alike = {other: differing(other) for other in chunks if re.split(r"\d+", other) == re.split(r"\d+", file)}
    of_ranks = set().union(*(at for other, at in alike.items() if len(at) == 1 and corners(other) != corners(file)))
    return [other for other, at in alike.items() if at <= of_ranks]


def _chunks_in(content: Content) -> dict[str, _Chunks]:
    found = {}
    for key, value in content.items():
        if isinstance(value, torch.Tensor) and "_local_shards" in vars(value):
            shards = {tuple(shard.metadata.shard_offsets): shard.tensor for shard in value._local_shards}
            found[key] = _Chunks(value._metadata.size, shards)
        elif is_sharded(value) and (corner := _corner(value)) is not None:
            local = value._local_tensor
            found[key] = _Chunks(value.shape, {corner: local} if local.numel() else {})
    return found


def _corner(tensor: Any) -> tuple[int, ...] | None:
    """Of a DTensor's shard, on the rank that saved it. A strided one is no box."""
    corner, shape, mesh = [0] * tensor.dim(), list(tensor.shape), tensor.device_mesh
    for placement, ranks, rank in zip(tensor.placements, mesh.shape, mesh.get_coordinate(), strict=True):
        if hasattr(placement, "split_factor") or placement.is_partial():
            return None
        if hasattr(placement, "dim"):
            size = -(-shape[placement.dim] // ranks)
            corner[placement.dim] += rank * size
            shape[placement.dim] = max(0, min(size, shape[placement.dim] - rank * size))
    return tuple(corner)


def _read(by_corner: dict[tuple[int, ...], torch.Tensor], lack: Exception, box: Box) -> torch.Tensor:
    sizes, filled = [span.stop - span.start for span in box], 0
    target = torch.empty(sizes, dtype=next(iter(by_corner.values())).dtype, device="cpu")
    for corner, chunk in by_corner.items():
        source = [slice(max(0, span.start - at), max(0, span.stop - at)) for span, at in zip(box, corner, strict=True)]
        part = chunk.detach()[tuple(source)]
        starts = (max(0, at - span.start) for span, at in zip(box, corner, strict=True))
        target[tuple(slice(start, start + size) for start, size in zip(starts, part.shape, strict=True))] = part
        filled += part.numel()
    if filled < math.prod(sizes):
        raise lack
    return target
