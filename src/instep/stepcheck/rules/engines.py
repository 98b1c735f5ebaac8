"""A script that does for itself what its engine does, or is meant to do. One process makes the same mistake."""

from collections.abc import Iterator
from dataclasses import dataclass

from instep.stepcheck.evidence import UNEXPLAINED, Evidence, Rule
from instep.stepcheck.measure.table import Table


@dataclass(kw_only=True)
class DividedTwice(Evidence):
    """The script divides its loss by the accumulation count, and so does the engine."""

    cause = "gradient-scale"
    stage = "gradient"
    certain = True

    engine: str
    count: int


@dataclass(kw_only=True)
class MayBeDividedTwice(DividedTwice):
    """What it divides is a sum, so that number may count terms or samples."""

    weight = "note"


@dataclass(kw_only=True)
class ClippedInVain(Evidence):
    """The script clips gradients that the engine has already taken, and the engine doesn't clip."""

    cause = "clipped-per-rank"
    stage = "gradient"
    certain = True
    explains = UNEXPLAINED  # it may shorten what a rank has accumulated so far

    engine: str


def find(table: Table) -> Iterator[Evidence]:
    side, facts = table.candidate, table.candidate.facts
    if facts.divides_twice and side.records:
        kind = MayBeDividedTwice if facts.divides_a_sum else DividedTwice
        yield kind(step=0, ranks=side.ranks, engine=facts.engine, count=facts.divides_twice)
    if facts.clips_in_vain and side.records:
        yield ClippedInVain(step=0, ranks=side.ranks, engine=facts.engine)


RULE = Rule(find, (DividedTwice, MayBeDividedTwice, ClippedInVain))
