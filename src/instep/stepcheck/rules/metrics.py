"""Logged figures that are not the reference's."""

from collections.abc import Iterator
from dataclasses import dataclass

from instep.stepcheck.evidence import Evidence, Rule
from instep.stepcheck.measure import logged, rounding
from instep.stepcheck.measure.logged import FigureGap
from instep.stepcheck.measure.table import Table


@dataclass(kw_only=True)
class FigureDiffers(Evidence):
    """What this rule's evidence has in common."""

    stage = "metric"

    gap: FigureGap
    likewise: list[str]  # further figures with the same cause


@dataclass(kw_only=True)
class NotReduced(FigureDiffers):
    """An evaluation's figure covers one rank's samples."""

    cause = "metric-not-reduced"


@dataclass(kw_only=True)
class RunningFigure(FigureDiffers):
    """So does a running loss of the training, which is usual."""

    cause = "metric-not-reduced"
    weight = "note"


@dataclass(kw_only=True)
class ReducedWrongly(FigureDiffers):
    """An evaluation's figure is the same on all ranks, or follows a collective."""

    cause = "metric-differs"


def find(table: Table) -> Iterator[Evidence]:
    by_kind: dict[type[FigureDiffers], list[FigureGap]] = {}
    # Values that only differ once they are shaken might be timings, until they prove to be those of one shard.
    evaluations = [gap for gap in table.figures.of("evaluation").values() if not gap.shaken or gap.equals_rank_0s_shard]
    evaluations = [gap for gap in evaluations if not gap.is_in_doubt]
    for gap in [*evaluations, *(table.figures.of("loss").values() if table.candidate.world > 1 else ())]:
        by_kind.setdefault(_kind(gap), []).append(gap)
    for kind, (first, *rest) in by_kind.items():
        yield kind(
            step=max(0, first.entry.step - 1),
            ranks=table.candidate.ranks[: 1 if kind is RunningFigure or _is_local(first) else None],
            metric=first.entry.name,
            observed=rounding.relative(abs(first.entry.value - first.expected), abs(first.expected)),
            limit=logged.LIMIT,
            gap=first,
            likewise=[gap.entry.name for gap in rest],
        )


def _kind(gap: FigureGap) -> type[FigureDiffers]:
    if gap.source == "loss":
        return RunningFigure
    return NotReduced if _is_local(gap) or gap.equals_rank_0s_shard else ReducedWrongly


def _is_local(gap: FigureGap) -> bool:
    return gap.ranks_apart or (gap.sharded and gap.only_on_rank_0 and not gap.entry.collectives)


RULE = Rule(find, (NotReduced, RunningFigure, ReducedWrongly))
