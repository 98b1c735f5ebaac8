"""How large a gap rounding can explain. docs/measurements.md has the gaps of healthy runs."""

import math
from dataclasses import dataclass, field

import numpy as np

from instep.stepcheck.sides import Array, norm

OF_ITSELF = 1e-4  # a gradient's limit, as a share of its own norm
OF_THE_WHOLE = 1e-6  # plus this share of the whole gradient's norm, as some are zero in exact arithmetic
BETWEEN_RANKS = 1e-5  # replicas hold the same bits; only their sketches round differently
OF_A_NORM = 5e-3  # clipping's factor: a float32 norm over tens of millions of elements is that coarse
OF_THE_UPDATE = 1e-3
ULPS = 1e-6  # an update is a difference of weights, and can't be more exact than they are
OF_A_VALUE = 1e-4  # losses, logged figures, buffers, initial weights
OF_AN_ACTIVATION = 3e-5  # or of its gradient, in the search for a place. It decides no verdict
TIMES_THE_NOISE = 10.0
IN_HALF_PRECISION = 200  # times the limits of a gradient or a loss: bfloat16 rounds by 2e-3, a few times in a row


@dataclass
class Noise:
    """What an ulp's nudge did to the reference: by stage and tensor, its gap as a multiple of the usual limit."""

    ratios: dict[tuple[str, str], float] = field(default_factory=dict)

    def widen(self, stage: str, names: list[str], limits: Array) -> Array:
        factors = [max(1.0, TIMES_THE_NOISE * self.ratios.get((stage, name), 0.0)) for name in names]
        return np.asarray(limits * factors)


def gradient_limits(norms: Array, *, coarse: bool) -> Array:
    return np.asarray((OF_ITSELF * norms + OF_THE_WHOLE * norm(norms)) * (IN_HALF_PRECISION if coarse else 1) + 1e-30)


def on_a_repeated_batch(in_float32: float, *, coarse: bool) -> float:
    """Of the whole gradient. A batch of another size rounds otherwise, in bfloat16 by 2**16 times as much."""
    return max(0.1, TIMES_THE_NOISE * 2**16 * in_float32) if coarse else max(0.02, TIMES_THE_NOISE * in_float32)


def is_about(value: float, number: float, *, coarse: bool) -> bool:
    """For a factor between two gradients."""
    return math.isclose(value, number, rel_tol=OF_ITSELF * (IN_HALF_PRECISION if coarse else 10))


def ranks_apart(sketches: Array) -> Array:
    """`[rank, tensor]`: whether a rank's copy differs from rank 0's."""
    return np.asarray(norm(sketches - sketches[0]) > BETWEEN_RANKS * norm(sketches).max(axis=0))


def relative(gap: float, size: float) -> float:
    return float(gap / size) if size else 1.0
