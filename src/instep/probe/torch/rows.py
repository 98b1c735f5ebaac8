"""Sketches a tensor along each of its axes; see `Rows`."""

from __future__ import annotations

import functools
from typing import Any

import torch

from instep.probe.torch.compilers import is_real
from instep.probe.torch.sketches import random_integers
from instep.records.computation import MASKED, PROJECTIONS, Rows
from instep.records.trace import pack

_PERIOD = 8191
_MOST_SLICES = 2**22  # a sketch has numbers for each, and an engine's flat bucket has hundreds of millions
_IN_PLACE_OF_NAN = 1234.5


def can_sketch(tensor: Any) -> bool:
    is_plain = is_real(tensor) and tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return is_plain and sum(tensor.shape) <= _MOST_SLICES


@functools.lru_cache(maxsize=512)
def _weights(projection: int, axis: int, length: int, device: torch.device) -> torch.Tensor:
    """Of either sign and about 1 in size. Signs alone would cancel exactly in a tensor of equal values."""
    drawn = random_integers(_PERIOD, 2**16, seed=100 * projection + axis).float() / 2**15 - 1
    return (drawn + drawn.sign().add(0.5).sign() / 2).repeat(length // _PERIOD + 1)[:length].to(device)


@torch.no_grad()
def sketch_rows(tensor: torch.Tensor, *, may_be_masked: bool = False) -> Rows:
    with torch.autocast(tensor.device.type, enabled=False):
        values = (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).detach().float()
        values = values.nan_to_num(_IN_PLACE_OF_NAN, posinf=_IN_PLACE_OF_NAN)
        if may_be_masked and values.numel() > 1:
            values = values.masked_fill(values < MASKED, -1)
        values = values.clamp(-1e18, 1e18)
        shape, norm = list(values.shape), float(values.norm())
        if not shape:
            return Rows(shape, norm, [pack([float(values)] * PROJECTIONS)])
        sums = [_along_each_axis(values, projection) for projection in range(PROJECTIONS)]
        return Rows(shape, norm, [pack(torch.stack(each, 1).flatten().tolist()) for each in zip(*sums, strict=True)])


def _along_each_axis(values: torch.Tensor, projection: int) -> list[torch.Tensor]:
    axes = range(values.dim())
    if len(axes) == 1:
        return [values]
    weights = [_weights(projection, axis, length, values.device) for axis, length in enumerate(values.shape)]
    for axis in axes:
        values = values * weights[axis].view([-1 if other == axis else 1 for other in axes])
    return [values.sum([other for other in axes if other != axis]) / weights[axis] for axis in axes]
