"""Linear sketches of NumPy arrays."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from instep.probe import pins
from instep.probe.sketches import PADDED_WIDTH, SIGN_PERIOD, WIDTH, sign_start
from instep.records.trace import BUCKETS, PART_GROUPS, Sketch, pack, part_group

Arrays = Mapping[str, Any]


@functools.cache
def _signs(count: int) -> Any:
    # RandomState's streams never change between NumPy's versions, so stored traces stay comparable.
    return np.random.RandomState(count).randint(2, size=count).astype(np.float32) * 2 - 1


def _buckets(name: str, tensor: Any) -> Any:
    flat = np.asarray(tensor, dtype=np.float32).reshape(-1)
    rows, rest = divmod(flat.size, WIDTH)
    signs = _signs(SIGN_PERIOD)[(sign_start(name) + np.arange(rows + 1)) % SIGN_PERIOD]
    columns = np.zeros(PADDED_WIDTH)
    with np.errstate(all="ignore"):
        columns[:WIDTH] = signs[:rows] @ flat[: rows * WIDTH].reshape(rows, WIDTH)
        columns[:rest] += signs[rows] * flat[rows * WIDTH :]
        return (columns * _signs(columns.size)).reshape(-1, BUCKETS).sum(axis=0)


def _packed(values: Any) -> Sketch:
    with np.errstate(over="ignore"):
        return pack(values.astype(np.float32).tolist())


def sketches(tensors: Arrays, factor: float = 1.0) -> dict[str, Sketch]:
    return {name: _packed(_buckets(name, tensor) * factor) for name, tensor in tensors.items()}


def unpacked(name: str, tensor: Any) -> list[float]:
    return list(map(float, _buckets(name, tensor)))


def whole_model(tensors: Arrays, factor: float) -> Sketch:
    sections = np.zeros((PART_GROUPS, BUCKETS))
    for name, tensor in tensors.items():
        sections[part_group(name)] += _buckets(name, tensor) * factor
    return _packed(sections.ravel())


def size_of(values: Any) -> float:
    return pins.size(float(np.sqrt(np.mean(np.square(values, dtype=np.float64)))) if values.size else 0.0)
