"""A loss that is a sum over the samples, plus a term that doesn't depend on them."""

import numpy as np

from instep.stepcheck.measure import rounding
from instep.stepcheck.measure.table import Table
from instep.stepcheck.sides import norm

_LEAST_STEPS = 3
_MOVED_BY_PINS = 0.05  # of a penalty's gradient: from step to step, the weights move by 1.4%


def is_a_sum_and_a_penalty(table: Table) -> bool:
    """Then a batch that is k times as large has k times the gradient, but for a rest that is the same in each step."""
    rows = [row for row in table.rows if row.gradients and not row.other_draw]
    if len(rows) < _LEAST_STEPS:
        return False
    names, sides = list(table.ratios), (table.candidate, table.reference)
    ours, theirs = (
        np.array([side.sketches(row.record, "before_clipping", names).mean(axis=0) for row in rows]) for side in sides
    )
    rests = table.reference.facts.enlarged * ours - theirs  # [step, tensor, bucket]
    typical = np.median(rests, axis=0)
    limits = np.array([rounding.gradient_limits(norm(step), coarse=table.candidate.is_coarse) for step in theirs])
    return bool((norm(rests - typical) <= _MOVED_BY_PINS * norm(typical) + limits).all())
