"""The check turns dropout off, so it compares what was asked for."""

from collections.abc import Iterator
from dataclasses import dataclass

from instep.records.facts import Applied
from instep.stepcheck.evidence import Evidence, Rule
from instep.stepcheck.measure.table import Table


@dataclass(kw_only=True)
class DropoutDiffers(Evidence):
    """Some rank asks for other rates than the reference."""

    cause = "loss-differs"
    stage = "loss"

    rates: list[float]  # of the first such rank
    expected: list[float]


def find(table: Table) -> Iterator[Evidence]:
    both_have_it = all(Applied.NO_DROPOUT in side.facts.controls for side in (table.candidate, table.reference))
    for row in table.rows:
        expected = row.theirs[0].dropout
        asked = dict(zip(table.candidate.ranks, (step.dropout for step in row.ours), strict=True))
        ranks = [rank for rank, rates in asked.items() if rates != expected]
        # Rates are read from modules, so a side that calls the function has dropout and no rate.
        unknown = both_have_it and len(set(map(tuple, asked.values()))) == 1 and not (expected and row.ours[0].dropout)
        if row.comparable and ranks and not unknown and all(step.inputs for step in row.ours):
            yield DropoutDiffers(
                step=row.step, record=row.record, ranks=ranks, rates=asked[ranks[0]], expected=expected
            )


RULE = Rule(find, (DropoutDiffers,))
