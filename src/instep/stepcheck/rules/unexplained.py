"""A gap in the gradient that recurs, and has none of the known shapes."""

from collections.abc import Iterator
from dataclasses import dataclass

from instep.stepcheck.evidence import Evidence, Reading, Rule, at
from instep.stepcheck.measure import rounding
from instep.stepcheck.measure.gaps import Gap
from instep.stepcheck.measure.table import Table


@dataclass(kw_only=True)
class Unexplained(Reading):
    """The reading of last resort."""


@dataclass(kw_only=True)
class LossDiffers(Unexplained):
    """The same weights and samples give another loss."""

    cause = "loss-differs"
    stage = "loss"

    loss: float
    expected: float
    gradient: Gap


@dataclass(kw_only=True)
class GradientDiffers(Unexplained):
    """The loss is the same, or could not be seen."""

    cause = "gradient-differs"
    stage = "gradient"

    norm_ratio: float


@dataclass(kw_only=True)
class OtherDraws(Unexplained):
    """The sides could not be given the same random numbers."""

    cause = "data-differs"
    stage = "data"
    weight = "undecided"

    call: str


@dataclass(kw_only=True)
class TooCoarse(Unexplained):
    """The weights' precision can explain the gap."""

    cause = "gradient-differs"
    stage = "gradient"
    weight = "undecided"

    dtype: str


def find(table: Table) -> Iterator[Evidence]:
    ours, theirs = table.candidate.facts, table.reference.facts
    for row in table.rows:
        if not row.gradient_gap or not row.gradient_gap.recurs:
            continue
        gap = row.gradient_gap.gap
        place, count = at(row, gap), len(gap.each)
        if draws := ours.unmatched_draws or theirs.unmatched_draws:
            yield OtherDraws(step=row.step, record=row.record, count=count, total=gap.total, call=draws[0])
        elif dtype := ours.low_precision or theirs.low_precision:
            yield TooCoarse(step=row.step, record=row.record, count=count, total=gap.total, dtype=dtype)
        elif row.losses and not row.losses.agree:
            loss, expected = row.losses.candidate, row.losses.reference
            observed = rounding.relative(abs(loss - expected), abs(expected))
            place.update({"tensor": None, "observed": observed, "limit": rounding.OF_A_VALUE})
            yield LossDiffers(**place, loss=loss, expected=expected, gradient=gap)
        else:
            yield GradientDiffers(**place, norm_ratio=row.gradient_gap.norm_ratio)


RULE = Rule(find, (LossDiffers, GradientDiffers, OtherDraws, TooCoarse))
