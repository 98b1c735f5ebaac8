"""What the step check records of one replica's tensors, and the weights that it pins them to."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from instep.records.plan import Plan
from instep.records.trace import BUCKETS, PART_GROUPS, Sketch, Step, pack, part_group

Arrays = Mapping[str, Any]

_WIDTH = 1021  # prime, or a rank-one error could vanish
_SIGN_PERIOD = 8191
_NOISE_PERIOD = 131_071
_PERTURBATION = 0.01  # of the tensor's RMS
_SIZE_OF_ZEROS = 0.1
_NUDGE = 2e-5  # of the perturbation, which makes it about an ulp of the weights


@functools.cache
def _signs(count: int) -> Any:
    # RandomState's streams never change between NumPy's versions, so stored traces stay comparable.
    return np.random.RandomState(count).randint(2, size=count).astype(np.float32) * 2 - 1


@functools.cache
def _noise() -> Any:
    return ((np.random.RandomState(3).randint(2**16, size=_NOISE_PERIOD) - 2**15) * (3**0.5 / 2**15)).astype(np.float32)


def _buckets(name: str, tensor: Any) -> Any:
    flat = np.asarray(tensor, dtype=np.float32).reshape(-1)
    rows, rest = divmod(flat.size, _WIDTH)
    signs = _signs(_SIGN_PERIOD)[(zlib.crc32(name.encode()) + np.arange(rows + 1)) % _SIGN_PERIOD]
    columns = np.zeros(-(-_WIDTH // BUCKETS) * BUCKETS)
    with np.errstate(all="ignore"):
        columns[:_WIDTH] = signs[:rows] @ flat[: rows * _WIDTH].reshape(rows, _WIDTH)
        columns[:rest] += signs[rows] * flat[rows * _WIDTH :]
        return (columns * _signs(columns.size)).reshape(-1, BUCKETS).sum(axis=0)


def _packed(values: Any) -> Sketch:
    with np.errstate(over="ignore"):
        return pack(values.astype(np.float32).tolist())


def sketches(tensors: Arrays, factor: float = 1.0) -> dict[str, Sketch]:
    return {name: _packed(_buckets(name, tensor) * factor) for name, tensor in tensors.items()}


def whole_model(tensors: Arrays, factor: float) -> Sketch:
    sections = np.zeros((PART_GROUPS, BUCKETS))
    for name, tensor in tensors.items():
        sections[part_group(name)] += _buckets(name, tensor) * factor
    return _packed(sections.ravel())


class Pins:
    """After each step a weight is set to its initial value plus a perturbation that both sides know in advance."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._initial: dict[str, Any] = {}
        self._sizes: dict[str, float] = {}
        self._last: dict[str, int] = {}  # the step after which each was pinned

    def before_update(self, step: Step, weights: Arrays) -> None:
        for name, values in weights.items():
            if name not in self._initial:
                self._initial[name] = np.array(values)
                rms = float(np.sqrt(np.mean(np.square(values, dtype=np.float64)))) if values.size else 0.0
                step.size[name] = self._sizes[name] = rms or _SIZE_OF_ZEROS
                step.shapes[name] = list(values.shape)
                step.start.update(sketches({name: values}))
            elif name in self._last and not np.array_equal(values, self._value(name), equal_nan=True):
                step.moved.update(sketches({name: values}))

    def advance(self, name: str, step: int) -> Any:
        self._last[name] = step
        return self._value(name)

    def _value(self, name: str) -> Any:
        initial = self._initial[name]
        shift = zlib.crc32(f"{self._plan.controls.pin_seed} {self._last[name]} {name}".encode()) % _NOISE_PERIOD
        noise = np.resize(np.roll(_noise(), -shift), initial.size).reshape(initial.shape)
        amplitude = self._sizes[name] * _PERTURBATION * (1 + _NUDGE * self._plan.controls.nudged_weights)
        return np.asarray(initial + noise * np.float32(amplitude), dtype=initial.dtype)
