"""Short hashes that tell samples apart, without NumPy."""

from __future__ import annotations

import ctypes
import functools
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

_DEPTH = 4
_SEQUENCES, _NUMBERS = (tuple, list), (int, float)  # made once, as `of` runs for each sample


@functools.lru_cache(maxsize=256)
def _array_type(size: int) -> Any:
    """ctypes holds these only weakly, and making one costs more than hashing a sample."""
    return ctypes.c_char * size


def _memory(tensor: torch.Tensor) -> tuple[Any, torch.Tensor]:
    """The tensor's bytes, and the tensor that must outlive them."""
    if not (tensor.is_cpu and tensor.layout == torch.strided and tensor.is_contiguous()):
        tensor = tensor.detach().to_dense().cpu().contiguous()
    return _array_type(tensor.nbytes).from_address(tensor.data_ptr()), tensor


def of(value: Any, mark: int = 0, depth: int = _DEPTH) -> int:
    if isinstance(value, _SEQUENCES):
        if value and isinstance(value[0], _NUMBERS):
            return zlib.crc32(repr([item for item in value if isinstance(item, int | float)]).encode(), mark)
        for item in value if depth else ():
            mark = of(item, mark, depth - 1)
        return mark
    if isinstance(value, torch.Tensor):
        memory, _alive = _memory(value)
        return zlib.crc32(memory, mark)
    if isinstance(value, str | bytes | int | float):
        return zlib.crc32(repr(value).encode(), mark)
    if isinstance(value, Mapping):
        return of([(value[key],) for key in sorted(value, key=str)], mark, depth + 1) if depth else mark
    if hasattr(value, "tobytes"):  # arrays and images
        return zlib.crc32(value.tobytes(), mark)
    return of(vars(value), mark, depth - 1) if depth and hasattr(value, "__dict__") else mark


def tensors_in(value: Any, depth: int = _DEPTH) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif depth and isinstance(value, tuple | list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item, depth - 1)


def content(value: Any) -> float:
    """A sum over a batch's data that, unlike a hash, survives a change in the last bit."""
    floats = [tensor for tensor in _data(value) if tensor.is_floating_point()]
    return sum(float(tensor.detach().abs().sum()) for tensor in floats)


def of_elements(inputs: Any) -> int:
    """Of the first tensor's. Those of its parts add up to it, along whichever axis it is cut."""
    for tensor in _data(inputs)[:1]:
        bits = tensor.detach().float().view(torch.int32).long() if tensor.is_floating_point() else tensor.real.long()
        return int(((bits + 1) % 1_000_003).square().remainder(999_983).sum())
    return 0


class Rows(NamedTuple):
    marks: list[int]
    content: float


def of_rows(inputs: Any) -> Rows:
    """A fingerprint for each sample that goes into a model, and their content. Activations are no samples."""
    data = [tensor for tensor in _data(inputs) if tensor.dim() and tensor.numel()]
    marks = [0] * len(data[0]) if data else []
    for tensor in data:
        if len(tensor) == len(marks):
            memory, _alive = _memory(tensor)
            view, width = memoryview(memory), tensor.nbytes // len(marks)
            marks = [zlib.crc32(view[row * width : (row + 1) * width], mark) for row, mark in enumerate(marks)]
    return Rows(marks, content(data))


def _data(value: Any) -> list[torch.Tensor]:
    plain = (tensor for tensor in tensors_in(value) if type(tensor) is torch.Tensor and not tensor.is_nested)
    return [tensor for tensor in plain if tensor.grad_fn is None and tensor.layout == torch.strided]
