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
    replay_agrees: bool | None  # None if there was none that could tell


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

    call: str | None  # None for a generator that the probe can't see


@dataclass(kw_only=True)
class JoinedByRows(Unexplained):
    """The data set's own batches were joined along their first axis, which need not be that of the samples."""

    cause = "data-differs"
    stage = "data"
    weight = "undecided"


@dataclass(kw_only=True)
class TooCoarse(Unexplained):
    """Half precision can explain the gap."""

    cause = "gradient-differs"
    stage = "gradient"
    weight = "undecided"


def find(table: Table) -> Iterator[Evidence]:
    replay = table.replay
    telling = [step for step in replay.steps if step.binds or step.agrees] if replay and not replay.collectives else []
    agrees = all(step.agrees for step in telling) if telling else None
    for row in table.rows:
        if not row.gradient_gap or not row.gradient_gap.recurs:
            continue
        gap = row.gradient_gap.gap
        place, count = at(row, gap), len(gap.each)
        if row.other_draw:
            yield OtherDraws(step=row.step, record=row.record, count=count, total=gap.total, call=row.other_draw)
        elif table.reference.facts.enlarged and any(epoch[0].whole_batches for epoch in table.candidate.epochs):
            yield JoinedByRows(step=row.step, record=row.record, count=count, total=gap.total)
        elif row.losses and not row.losses.agree:
            loss, expected = row.losses.candidate, row.losses.reference
            observed = rounding.relative(abs(loss - expected), abs(expected))
            place.update({"tensor": None, "observed": observed, "limit": rounding.OF_A_VALUE})
            yield LossDiffers(**place, loss=loss, expected=expected, gradient=gap, replay_agrees=agrees)
        elif table.candidate.is_coarse or table.reference.is_coarse:
            yield TooCoarse(step=row.step, record=row.record, count=count, total=gap.total)
        else:
            yield GradientDiffers(**place, norm_ratio=row.gradient_gap.norm_ratio)


RULE = Rule(find, (LossDiffers, GradientDiffers, OtherDraws, JoinedByRows, TooCoarse))
