"""Pinned weights: after each step a tensor is set to its initial value plus a perturbation known in advance.

Each framework has a table of noise and its own arithmetic. Stored traces depend on every number here.
"""

from __future__ import annotations

import zlib

from instep.records.plan import Controls

NOISE_PERIOD = 131_071
_PERTURBATION = 0.01  # of the tensor's size
_SIZE_OF_ZEROS = 0.1
_NUDGE = 2e-5  # of the perturbation, which makes it about an ulp of the weights


def size(rms: float) -> float:
    return rms or _SIZE_OF_ZEROS


def amplitude(size: float, controls: Controls) -> float:
    return size * _PERTURBATION * (1 + _NUDGE * controls.nudged_weights)


def noise_start(name: str, step: int, controls: Controls) -> int:
    """The place in the table of noise for the tensor's first element."""
    return zlib.crc32(f"{controls.pin_seed} {step} {name}".encode()) % NOISE_PERIOD
