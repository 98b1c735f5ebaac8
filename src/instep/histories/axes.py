"""Which columns count the steps and the epochs."""

import re
from collections.abc import Iterable, Sequence

import numpy as np

from instep.histories.frame import Floats

STEPS = ["step", "global_step", "trainer/global_step", "train/global_step", "_step", "iteration", "iter", "steps"]
STEPS += ["iterations", "globalstep", "batch_idx", "batch"]
EPOCHS = ["epoch", "epochs", "train/epoch"]
MAYBE_SIZES = {"batch", "steps", "iterations"}  # as often a setting as a counter
OF_TOTAL = r"^\[?\s*([0-9]+(?:\.[0-9]+)?)\s*(?:/|of)\s*[0-9]+\s*\]?$"  # 1/3


def key(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def is_axis(name: str) -> bool:
    return key(name) in STEPS + EPOCHS


def named(names: Iterable[str], wanted: Sequence[str]) -> list[str]:
    """Those of `names` that are wanted, however spelled, the most wanted first."""
    by_key = {key(name): name for name in reversed(list(names))}
    return [by_key[word] for word in wanted if word in by_key]


def can_count(name: str, steps: Floats, epochs: Floats | None) -> bool:
    """Whether a column's numbers, beside one metric's values, can be the steps of those."""
    if np.isnan(steps).any():
        known = ~np.isnan(steps)
        steps, epochs = steps[known], None if epochs is None else epochs[known]
    if len(steps) < 2:
        return key(name) not in MAYBE_SIZES or epochs is None
    if steps.min() == steps.max():
        return False
    rises, falls = (steps[1:] > steps[:-1]).sum(), (steps[1:] < steps[:-1]).sum()
    if key(name) in STEPS and falls * 4 >= len(steps) and (steps % 1).any():  # seconds for a step, or its size
        return False
    if key(name) not in MAYBE_SIZES or 0 <= steps.min() <= 1:
        return True
    if key(name) == "batch" and epochs is not None and (epochs[1:] > epochs[:-1]).all():
        return len(steps) > 2 and not np.diff(steps, 2).any()  # else a size that grows with the epochs
    return bool(rises * 2 >= len(steps) - 1 and rises >= falls)


def steps_across_epochs(steps: Floats, epochs: Floats | None) -> Floats:
    """Steps that start again in every epoch, counted on from one epoch to the next. Others stay as they are."""
    if epochs is None or not (steps[1:] < steps[:-1]).any():
        return steps
    turns = np.flatnonzero(np.floor(epochs[1:]) > epochs[:-1])
    if not len(turns) or not (steps[turns + 1] < steps[turns]).all():
        return steps
    counted = np.zeros(len(steps))
    counted[turns + 1] = steps[turns] + (steps[turns + 1] == 0)
    np.cumsum(counted, out=counted)
    if (new_run := np.append(False, epochs[1:] < epochs[:-1])).any():
        counted -= np.maximum.accumulate(np.where(new_run, counted, 0))
    counted += steps
    return counted
