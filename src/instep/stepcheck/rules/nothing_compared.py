"""A check that could not have seen a fault never passes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from instep.stepcheck.evidence import Evidence, Rule
from instep.stepcheck.measure.table import Table

_LEAST_SENSITIVITY = 0.05

Reason = Literal["no-step", "no-reference-step", "weights-parted", "zero-gradients", "too-noisy"]


@dataclass(kw_only=True)
class NothingCompared(Evidence):
    """No gradient was held against the reference's, or none closely enough."""

    cause = "nothing-learned"
    stage = "control"
    weight = "undecided"

    reason: Reason


def find(table: Table) -> Iterator[Evidence]:
    if not table.candidate.records:
        yield NothingCompared(reason="no-step")
    elif not table.reference.records:
        yield NothingCompared(reason="no-reference-step")
    elif not table.ratios and not table.same_weights:
        yield NothingCompared(reason="weights-parted")
    elif all(row.is_zero for row in table.rows):
        yield NothingCompared(reason="zero-gradients")
    elif table.typical_sensitivity >= _LEAST_SENSITIVITY:
        yield NothingCompared(reason="too-noisy")


RULE = Rule(find, (NothingCompared,))
