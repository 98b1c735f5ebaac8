"""A mean of means over unequal numbers of samples or tokens."""

from collections.abc import Iterator
from dataclasses import dataclass

from instep.stepcheck.evidence import Evidence, Reading, Rule, at
from instep.stepcheck.measure.table import Row, Table
from instep.stepcheck.sides import Side


@dataclass(kw_only=True)
class UnequalWeighting(Reading):
    """The ranks' batches count equally, though they are not equal."""

    cause = "unequal-weighting"
    stage = "gradient"

    shares: list[float] | None  # that the reference gives them. None where their own gradients can't be seen
    samples: list[int]  # on each rank


@dataclass(kw_only=True)
class ShortLastBatch(UnequalWeighting):
    """It is the short batch that ends an epoch."""

    weight = "note"


def find(table: Table) -> Iterator[Evidence]:
    side = table.candidate
    totals = [sum(step.samples for step in steps) for steps in side.records]
    for row in table.rows:
        if not (found := row.gradient_gap):
            continue
        samples = [step.samples for step in side.readers.records[row.record]]
        hidden = not any(step.parts for step in row.ours) and (side.sharded or side.facts.no_parts)
        if found.shares or (hidden and len(set(samples)) > 1):
            short = 0 < sum(samples) < max(totals) and _ends_an_epoch(side, row, totals)
            kind = ShortLastBatch if short else UnequalWeighting
            yield kind(**at(row, found.gap), shares=found.shares, samples=samples)


def _ends_an_epoch(side: Side, row: Row, totals: list[int]) -> bool:
    if not any(one.training for one in side.traces[0].passes):
        return totals.count(max(totals)) >= len(totals) / 2 and len(set(totals)) == 2
    later = next((steps[0] for steps in side.records[row.record :] if steps[0].step > row.step), None)
    return later is None or later.epoch > row.ours[0].epoch


RULE = Rule(find, (UnequalWeighting, ShortLastBatch))
