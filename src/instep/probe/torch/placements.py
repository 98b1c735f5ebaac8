"""Where a rank's part of a tensor lies in the whole. Pins and sketches go by an element's place there."""

from __future__ import annotations

import functools
import itertools
import math
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import torch

from instep.probe.sketches import WIDTH

CHUNK = 128 * WIDTH

Strips = tuple[tuple[int, int], ...]  # ranges of the indices along one axis
Position: TypeAlias = int | torch.Tensor  # in the flat whole: of the first of consecutive elements, or of each


@dataclass(frozen=True)
class Placement:
    """A box that is cut from the whole along any axes. A flat shard holds the box's elements from `first` on."""

    shape: tuple[int, ...]  # the whole's
    box: tuple[Strips, ...]  # by axis
    first: int = 0
    groups: tuple[Any, ...] = field(default=(), compare=False)  # process groups whose parts make up the whole

    @classmethod
    def flat(cls, shape: Iterable[int], first: int = 0, groups: tuple[Any, ...] = ()) -> Placement:
        shape = tuple(shape)
        return cls(shape, tuple(((0, length),) for length in shape), first, groups)

    def within(self, shape: Iterable[int], axis: int, strips: Strips) -> Placement:
        """Where what seemed to be the whole is itself those strips of a larger tensor."""
        outer = _indices(strips)
        cut = _strips(outer[index] for index in _indices(self.box[axis]))
        return replace(self, shape=tuple(shape), box=(*self.box[:axis], cut, *self.box[axis + 1 :]))

    @functools.cached_property
    def offset(self) -> int | None:
        """Of the first element, if they follow each other in the whole."""
        if not self.shape or not all(self.box):
            return 0
        is_whole = [strips == ((0, length),) for strips, length in zip(self.box, self.shape, strict=True)]
        if len(self.box[0]) > 1 or not all(is_whole[1:]):
            return None
        return self.box[0][0][0] * math.prod(self.shape[1:]) + self.first

    def positions(self, start: int, end: int, device: torch.device) -> torch.Tensor:
        rest = torch.arange(self.first + start, self.first + end, device=device)
        found, stride = torch.zeros_like(rest), 1
        for strips, length in zip(reversed(self.box), reversed(self.shape), strict=True):
            indices = torch.cat([torch.arange(*strip, device=device) for strip in strips])
            found += indices[rest % len(indices)] * stride
            rest, stride = rest // len(indices), stride * length
        return found


@dataclass
class Shard:
    """This rank's values of a tensor. Without a placement, they are all of it."""

    local: torch.Tensor
    placement: Placement | None = None

    @classmethod
    def of(cls, tensor: Any) -> Shard:
        tensor = tensor.detach()
        if tensor.layout != torch.strided:
            return cls(tensor.to_dense())
        return cls(getattr(tensor, "_local_tensor", tensor), placement_of(tensor))

    @property
    def shape(self) -> list[int]:
        """The whole's."""
        return list(self.placement.shape if self.placement else self.local.shape)

    @property
    def piece(self) -> int | None:
        """The same on ranks that hold the same elements."""
        place = self.placement
        return zlib.crc32(repr((place.box, place.first, self.local.numel())).encode()) if place else None

    def flat(self) -> torch.Tensor:
        return (torch.view_as_real(self.local) if self.local.is_complex() else self.local).reshape(-1)

    def spans(self) -> Iterator[tuple[int, int]]:
        """Ranges of the flat part. Where its elements are consecutive, each is whole rows or a piece of one."""
        start, size, offset = 0, self.local.numel() * (2 if self.local.is_complex() else 1), self._offset
        while start < size:
            left, into_row = size - start, ((offset or 0) + start) % WIDTH
            length = min(left, WIDTH - into_row) if into_row or left < WIDTH else min(CHUNK, left - left % WIDTH)
            yield start, start + length
            start += length

    def position(self, start: int, end: int) -> Position:
        if (offset := self._offset) is not None:
            return offset + start
        assert self.placement
        return self.placement.positions(start, end, self.local.device)

    def rms(self) -> float:
        """Of the whole tensor, so every rank that holds a part of it must ask."""
        flat = self.flat()
        squares = torch.zeros((), dtype=torch.float64, device=flat.device)
        for start, end in self.spans():
            squares += flat[start:end].double().square().sum()
        for group in self.placement.groups if self.placement else ():
            # Shards may be offloaded to the CPU, which NCCL refuses.
            squares = squares.cuda() if torch.distributed.get_backend(group) == "nccl" else squares
            torch.distributed.distributed_c10d.all_reduce(squares, group=group)
        return float((float(squares) / max(1, math.prod(self.shape))) ** 0.5)

    @property
    def _offset(self) -> int | None:
        return self.placement.offset if self.placement else 0


def is_sharded(tensor: Any) -> bool:
    return any(hasattr(placement, "dim") for placement in getattr(tensor, "placements", ()))


def placement_of(tensor: Any) -> Placement | None:
    """A DTensor states its own."""
    return _on_a_mesh(tuple(tensor.shape), tensor.device_mesh, tensor.placements) if is_sharded(tensor) else None


@functools.lru_cache(maxsize=1024)
def _on_a_mesh(shape: tuple[int, ...], mesh: Any, placements: tuple[Any, ...]) -> Placement:
    """Has torch cut each axis's indices as it cuts the tensor, which covers uneven and strided shards."""
    indices = [torch.arange(length, device="cpu").view([1] * axis + [length]) for axis, length in enumerate(shape)]
    groups = []
    for dimension, placement in enumerate(placements):
        if hasattr(placement, "dim"):
            parts, _ = placement._split_tensor(indices[placement.dim], mesh.size(dimension), with_padding=False)
            indices[placement.dim] = parts[mesh.get_local_rank(dimension)]
            groups.append(mesh.get_group(dimension))
    return Placement(shape, tuple(_strips(axis.flatten().tolist()) for axis in indices), 0, tuple(groups))


def _indices(strips: Strips) -> list[int]:
    return [index for strip in strips for index in range(*strip)]


def _strips(indices: Iterable[int]) -> Strips:
    runs = (list(run) for _, run in itertools.groupby(enumerate(indices), lambda pair: pair[1] - pair[0]))
    return tuple((run[0][1], run[-1][1] + 1) for run in runs)
