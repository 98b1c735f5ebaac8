"""Three numbers for each tensor, by which ranks are compared without talking to each other."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from instep.records.looks import Summary

_CHUNK = 2**21  # elements, which are copied in float64
_READABLE = ("cpu", "cuda", "xpu")  # others lack float64, or would be made to compile


def summaries(tensors: Sequence[Any]) -> list[Summary | None]:
    """Of this rank's parts. It waits once for each device."""
    with torch.no_grad():
        sums = {place: _sums(local) for place, tensor in enumerate(tensors) if (local := _local(tensor)) is not None}
        found: dict[int, Summary] = {}
        for device in {each.device for each in sums.values()}:
            places = [place for place, each in sums.items() if each.device == device]
            rows = torch.stack([sums[place] for place in places]).tolist()
            found |= {place: (row[0] ** 0.5, row[1], row[2]) for place, row in zip(places, rows, strict=True)}
    return [found.get(place) for place in range(len(tensors))]


def _local(tensor: Any) -> torch.Tensor | None:
    local = getattr(tensor, "ds_tensor", getattr(tensor, "_local_tensor", tensor))
    is_plain = type(local) in (torch.Tensor, nn.Parameter) or hasattr(local, "_is_flat_param")
    if not (is_plain and local.layout == torch.strided and local.device.type in _READABLE and local.numel()):
        return None
    if not local.untyped_storage().size():  # sharding libraries free it between uses
        return None
    return torch.view_as_real(local.detach()) if local.is_complex() else local.detach()


def _sums(tensor: torch.Tensor) -> torch.Tensor:
    total = torch.zeros(3, dtype=torch.float64, device=tensor.device)
    for part in tensor.reshape(-1).split(_CHUNK):
        wide = part.double()
        total += torch.stack([wide.dot(wide), wide.sum(), wide[::3].sum()])
    return total
