"""Whether two sides trained on the same samples."""

import math
from collections import Counter
from collections.abc import Sequence

from instep.records.trace import Pass, RankTrace, Step


def is_sliced(one: Pass, world: int) -> bool:
    """Whether each rank loads the global batch, and gives the model a slice of it."""
    loaded, seen = len(one.fingerprints[0]) if one.fingerprints else 0, one.model_rows or 0
    return world > 1 and 0 < seen < loaded and abs(seen * world - loaded) < world


def batches_per_step(trace: RankTrace) -> int:
    first = next((one for one in trace.passes if one.training and one.fingerprints), None)
    if not (first and first.fingerprints[0] and trace.steps):
        return 1
    return max(1, round(len(trace.steps[0].fetched) / len(first.fingerprints[0])))


def same_inputs(candidate: Sequence[Step], reference: Sequence[Step]) -> bool:
    """Whether the models were called on the same rows."""
    return _model_rows(candidate) == _model_rows(reference)


def _model_rows(steps: Sequence[Step]) -> Counter[int]:
    return Counter(mark for step in steps for rows in step.inputs for mark in rows)


def same_data(candidate: Sequence[Step], reference: Sequence[Step]) -> bool:
    """Whether one step had the same samples on both sides, as read or as the model saw them."""
    fetched = [Counter(mark for step in side for mark in step.fetched) for side in (candidate, reference)]
    inputs = [_model_rows(candidate), _model_rows(reference)]
    if (fetched[0] and fetched[0] == fetched[1]) or (inputs[0] and inputs[0] == inputs[1]):
        return True
    samples = [sum(step.samples for step in side) for side in (candidate, reference)]
    if fetched[1] and Counter(candidate[0].fetched) == fetched[1] and inputs[0].total() == inputs[1].total() > 0:
        return True  # every rank loaded it all and kept a slice
    content = [sum(step.content for step in side) for side in (candidate, reference)]
    # Another machine may make the same data with other last bits.
    return samples[0] == samples[1] and content[0] > 0 and math.isclose(*content, rel_tol=3e-7)
