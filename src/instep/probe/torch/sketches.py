"""Linear sketches of tensors, made in cache-sized chunks so that no tensor is ever copied whole."""

from __future__ import annotations

import functools
from collections.abc import Mapping

import torch

from instep.probe.hooks import unpatched
from instep.probe.sketches import PADDED_WIDTH, SIGN_PERIOD, WIDTH, sign_start
from instep.probe.torch.placements import Position, Shard
from instep.records.trace import BUCKETS, Sketch, pack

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


class Sketcher:
    """Collects the sketches of several tensors, and reads them all back from the device at once."""

    def __init__(self) -> None:
        self._sums: dict[str, torch.Tensor] = {}

    def add(self, name: str, tensor: torch.Tensor | Shard, into: str | None = None) -> None:
        shard = tensor if isinstance(tensor, Shard) else Shard.of(tensor)
        flat = shard.flat()
        self.open(into or name, flat.device)
        for start, end in shard.spans():
            self.add_span(name, flat[start:end], shard.position(start, end), into)

    def open(self, name: str, device: torch.device) -> None:
        if name not in self._sums:
            self._sums[name] = torch.zeros(PADDED_WIDTH, dtype=torch.float32, device=device)

    def add_span(self, name: str, span: torch.Tensor, position: Position, into: str | None = None) -> None:
        total, size, signs = self._sums[into or name], span.numel(), _signs(span.device)[0]
        if span.dtype != torch.float32:
            span = span.to(torch.float32)
        if not isinstance(position, int):
            total.index_add_(0, position % WIDTH, span * signs[(sign_start(name) + position // WIDTH) % SIGN_PERIOD])
            return
        row, column = divmod(position, WIDTH)
        first = sign_start(name, row)
        if size >= WIDTH:
            total[:WIDTH].addmv_(span.view(-1, WIDTH).t(), signs[first : first + size // WIDTH])
        else:
            total[column : column + size].addcmul_(span, signs[first])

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


def sketch_all(tensors: Mapping[str, torch.Tensor | Shard]) -> dict[str, Sketch]:
    sketcher = Sketcher()
    for name, tensor in tensors.items():
        sketcher.add(name, tensor)
    return sketcher.packed()
