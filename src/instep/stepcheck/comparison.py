"""A table, with the evidence that the rules find in it."""

from dataclasses import dataclass, field

from instep.stepcheck import precedence
from instep.stepcheck.evidence import Evidence
from instep.stepcheck.measure.table import Table
from instep.stepcheck.rules.registry import RULES


@dataclass(frozen=True)
class Comparison:
    table: Table
    evidence: list[Evidence]  # the first of each cause, symptoms included
    set_aside: list[Evidence] = field(default_factory=list)  # what left it undecided, until a replay decided
    not_joined: str = ""  # why one process broke on the joined batch, so that the reference is a re-deal
    is_alone: bool = False  # no re-deal could run either, so the ranks are their own reference
    ends: Table | None = None  # of the pair that reached the ends of long epochs
    ends_not_reached: str = ""  # why that pair broke

    def has(self, *causes: str) -> bool:
        return any(one.cause in causes for one in self.evidence)


def apply_rules(table: Table, earlier: Comparison | None = None) -> Comparison:
    """`earlier` is the same comparison under other pins."""
    found = precedence.first_of_each_cause(one for rule in RULES for one in rule.find(table))
    return Comparison(table, precedence.with_earlier_faults(found, earlier.evidence) if earlier else found)
