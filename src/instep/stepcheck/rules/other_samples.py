"""A gap that says nothing, since the reference did not train on the candidate's samples."""

from collections.abc import Iterator
from dataclasses import dataclass

from instep.stepcheck.evidence import Evidence, Rule
from instep.stepcheck.measure.table import Table


@dataclass(kw_only=True)
class OtherSamples(Evidence):
    """The reference had other samples in the step."""

    cause = "data-differs"
    stage = "data"
    weight = "undecided"

    samples: int
    reference_samples: int


def find(table: Table) -> Iterator[Evidence]:
    for row in table.rows:
        if row.other_samples:
            ours, theirs = (sum(step.samples for step in steps) for steps in (row.ours, row.theirs))
            ranks = table.candidate.ranks
            yield OtherSamples(step=row.step, record=row.record, ranks=ranks, samples=ours, reference_samples=theirs)


RULE = Rule(find, (OtherSamples,))
