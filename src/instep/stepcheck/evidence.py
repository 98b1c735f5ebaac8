"""What a rule finds: a cause, where it shows, and the numbers that show it. render/steps words it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import ClassVar, Literal, TypedDict

from instep.records.results import Stage
from instep.stepcheck.measure.gaps import Gap
from instep.stepcheck.measure.table import Row, Table

# The causes that say no more than that there is a gap, which rounding might also have made.
UNEXPLAINED = ("gradient-differs", "loss-differs", "update-differs")


class Kind:
    """What a class of evidence declares, by plain assignment."""

    cause: ClassVar[str]  # its name in reports and for --allow
    stage: Stage
    weight: ClassVar[Literal["fault", "note", "undecided"]] = "fault"
    explains: ClassVar[tuple[str, ...]] = ()  # causes that are its symptoms, and go unreported beside it

    @property
    def certain(self) -> bool:
        """Whether a second pair of trainings could neither overturn it nor name it better."""
        return False


@dataclass(kw_only=True)
class Evidence(Kind):
    """Evidence that render/steps has no words for is reported by its docstring and its own fields.

    The docstring's first paragraph says what happened, and the rest what to do about it.
    """

    step: int | None = None
    record: int | None = None  # the row of the table, for what one step shows
    ranks: list[int] = field(default_factory=list)
    tensor: str | None = None
    metric: str | None = None
    observed: float | None = None
    limit: float | None = None


@dataclass(kw_only=True)
class InTensors(Evidence):
    """`tensor` is the first of `count` that are outside their limits, among `total`."""

    count: int
    total: int


@dataclass(kw_only=True)
class Reading(InTensors):
    """One way to account for a gradient that differs from the reference's. The first rule to offer one wins."""


@dataclass(frozen=True)
class Rule:
    find: Callable[[Table], Iterable[Evidence]]  # may yield a cause at every step that shows it
    evidence: tuple[type[Evidence], ...]  # every class that it yields


class Place(TypedDict):
    step: int
    record: int
    ranks: list[int]
    tensor: str | None
    observed: float
    limit: float
    count: int
    total: int


def at(row: Row, gap: Gap) -> Place:
    """The fields of an `InTensors`."""
    return Place(
        step=row.step,
        record=row.record,
        ranks=gap.ranks,
        tensor=gap.tensor,
        observed=gap.observed,
        limit=gap.limit,
        count=len(gap.each),
        total=gap.total,
    )
