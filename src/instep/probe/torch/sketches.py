"""Linear sketches of tensors, made in cache-sized chunks so that no tensor is ever copied whole."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from instep.probe.hooks import unpatched
from instep.probe.sketches import PADDED_WIDTH, SIGN_PERIOD, WIDTH, sign_start
from instep.records.trace import BUCKETS, Sketch, pack

CHUNK = 128 * WIDTH
_GLANCE = 16  # elements
HALF = (torch.float16, torch.bfloat16)


def random_integers(count: int, high: int, seed: int) -> torch.Tensor:
    """Integers, unlike floats, are drawn alike by every set of CPU kernels."""
    return unpatched(torch.randint)(high, (count,), generator=torch.Generator().manual_seed(seed), device="cpu")


@functools.cache
def _signs(device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    with torch.inference_mode(False):
        rows = random_integers(SIGN_PERIOD, 2, seed=1).float() * 2 - 1
        return rows.repeat(2).to(device), (random_integers(PADDED_WIDTH, 2, seed=2).float() * 2 - 1).to(device)


@dataclass
class Shard:
    """This rank's part of a tensor, flat, and where it lies in the whole."""

    local: torch.Tensor
    offset: int = 0
    copies: int = 1  # how many ranks hold this same part, if the tensor is sharded at all

    @classmethod
    def of(cls, tensor: Any) -> Shard:
        tensor = tensor.detach()
        if not is_sharded(tensor):
            return cls(
                tensor.to_dense() if tensor.layout != torch.strided else getattr(tensor, "_local_tensor", tensor)
            )
        mesh, offset, copies = tensor.device_mesh, 0, 1
        for dimension, placement in enumerate(tensor.placements):
            if placement.is_shard():
                rows = -(-tensor.shape[0] // mesh.size(dimension))
                offset = mesh.get_local_rank(dimension) * rows * (tensor.numel() // tensor.shape[0])
            else:
                copies *= mesh.size(dimension)
        return cls(tensor._local_tensor, offset, copies)

    def flat(self) -> torch.Tensor:
        return (torch.view_as_real(self.local) if self.local.is_complex() else self.local).reshape(-1)

    def spans(self) -> Iterator[tuple[int, int]]:
        """Ranges of the flat part, each either whole rows or a piece of one."""
        start, size = 0, self.local.numel() * (2 if self.local.is_complex() else 1)
        while start < size:
            left, into_row = size - start, (self.offset + start) % WIDTH
            length = min(left, WIDTH - into_row) if into_row or left < WIDTH else min(CHUNK, left - left % WIDTH)
            yield start, start + length
            start += length


def is_sharded(tensor: Any) -> bool:
    return any(placement.is_shard() for placement in getattr(tensor, "placements", ()))


def rms(tensor: Any) -> float:
    """Of the whole tensor, so every rank that holds a shard of it must ask."""
    shard = Shard.of(tensor)
    flat = shard.flat()
    squares = torch.zeros((), dtype=torch.float64, device=flat.device)
    for start, end in shard.spans():
        squares += flat[start:end].double().square().sum()
    for dimension, placement in enumerate(getattr(tensor, "placements", ())):
        if placement.is_shard():
            torch.distributed.all_reduce(squares, group=tensor.device_mesh.get_group(dimension))
    return float((float(squares) / max(1, tensor.numel())) ** 0.5)


class Sketcher:
    """Collects the sketches of several tensors, and reads them all back from the device at once."""

    def __init__(self) -> None:
        self._sums: dict[str, torch.Tensor] = {}

    def add(self, name: str, tensor: torch.Tensor, into: str | None = None) -> None:
        shard = Shard.of(tensor)
        flat = shard.flat()
        self.open(into or name, flat.device)
        for start, end in shard.spans():
            self.add_span(name, flat[start:end], shard.offset + start, 1 / shard.copies, into)

    def open(self, name: str, device: torch.device) -> None:
        if name not in self._sums:
            self._sums[name] = torch.zeros(PADDED_WIDTH, dtype=torch.float32, device=device)

    def add_span(self, name: str, span: torch.Tensor, position: int, weight: float, into: str | None = None) -> None:
        total, size = self._sums[into or name], span.numel()
        row, column = divmod(position, WIDTH)
        first = sign_start(name, row)
        signs = _signs(span.device)[0]
        if span.dtype != torch.float32:
            span = span.to(torch.float32)
        if size >= WIDTH:
            total[:WIDTH].addmv_(span.view(-1, WIDTH).t(), signs[first : first + size // WIDTH], alpha=weight)
        else:
            total[column : column + size].addcmul_(span, signs[first], value=weight)

    def values(self) -> dict[str, list[float]]:
        found: dict[str, list[float]] = {}
        for device in {total.device for total in self._sums.values()}:
            names = [name for name, total in self._sums.items() if total.device == device]
            signed = torch.stack([self._sums[name] for name in names]) * _signs(device)[1]
            found.update(zip(names, signed.view(len(names), -1, BUCKETS).sum(1).tolist(), strict=True))
        return {name: found[name] for name in self._sums}

    def packed(self) -> dict[str, Sketch]:
        return {name: pack(values) for name, values in self.values().items()}


def glance(tensor: torch.Tensor) -> torch.Tensor:
    """A few of its elements."""
    flat = Shard.of(tensor).flat()
    return flat[:: flat.numel() // _GLANCE | 1].clone()


def sketch_all(tensors: dict[str, torch.Tensor]) -> dict[str, Sketch]:
    sketcher = Sketcher()
    for name, tensor in tensors.items():
        sketcher.add(name, tensor)
    return sketcher.packed()
