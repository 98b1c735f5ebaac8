"""Tensors in a checkpoint, of which only the part is read that a rank holds."""

from __future__ import annotations

import math
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from instep.probe.torch.placements import Shard, is_sharded

Box = tuple[slice, ...]


class Incomplete(Exception):
    """A checkpoint lacks some of its files."""


class Unknown(Exception):
    """A checkpoint is laid out in a way that instep can't read, through no fault of its own."""


@dataclass(frozen=True)
class Stored:
    """Stands for a whole tensor that lies in pieces."""

    shape: torch.Size
    itemsize: int
    read: Callable[[Box], torch.Tensor]

    def whole(self) -> torch.Tensor:
        return self.read(tuple(slice(0, length) for length in self.shape))


def mapped(path: Path) -> Any:
    """What torch has saved. A tensor takes memory only when it is read."""
    return torch.load(str(path), map_location="cpu", weights_only=False, mmap=zipfile.is_zipfile(path))


def describe(error: Exception) -> tuple[str, str]:
    """Why a checkpoint could not be read, and that fault's cause, if it is one."""
    if isinstance(error, Incomplete | Unknown):
        return str(error), "checkpoint-incomplete" * isinstance(error, Incomplete)
    return f"{type(error).__name__}: {error}", "checkpoint-unreadable"


def is_whole(value: Any, own: Shard) -> bool:
    is_plain = isinstance(value, Stored) or (_has_values(value) and not is_sharded(value))
    return is_plain and list(value.shape) == own.shape


def fits(value: Any, own: Shard) -> bool:
    """As the whole tensor, or as some rank's part that is shaped like this one's."""
    if is_whole(value, own):
        return True
    return (isinstance(value, Stored) or _has_values(value)) and _local(value).shape == own.local.shape


def cut(value: Any, own: Shard) -> torch.Tensor:
    """What belongs in the place of `own`, from a value that fits."""
    whole, place = _local(value), own.placement
    if not own.local.numel():
        return own.local
    if place is None or not place.shape or not is_whole(value, own):
        return whole.whole() if isinstance(whole, Stored) else whole
    indices = [torch.cat([torch.arange(*strip, device="cpu") for strip in strips]) for strips in place.box]
    # A flat shard begins and ends within rows.
    row, count = math.prod(map(len, indices[1:])), own.local.numel()
    indices[0] = indices[0][place.first // row : -(-(place.first + count) // row)]
    box = tuple(slice(int(along.min()), int(along.max()) + 1) for along in indices)
    part = whole.read(box) if isinstance(whole, Stored) else whole[box]
    for axis, (along, span) in enumerate(zip(indices, box, strict=True)):
        if len(place.box[axis]) > 1:
            part = part.index_select(axis, along - span.start)
    return part.reshape(-1)[place.first % row :][:count].view(own.local.shape)


def _has_values(value: Any) -> bool:
    """A ShardedTensor is cut otherwise than the flat buffer that it was made from."""
    return isinstance(value, torch.Tensor) and not hasattr(value, "local_shards") and not value.is_meta


def _local(value: Any) -> Any:
    return getattr(value, "_local_tensor", value)
