"""NaN or infinity."""

from collections.abc import Iterator
from dataclasses import dataclass

from instep.records.results import Stage
from instep.stepcheck.evidence import Evidence, Rule
from instep.stepcheck.measure.finite import NonFinite, non_finite_buffers
from instep.stepcheck.measure.table import Table


@dataclass(kw_only=True)
class NotFinite(Evidence):
    """The candidate's loss, or a tensor of the step."""

    cause = "not-finite"
    certain = True

    stage: Stage
    loss: float | None
    empty_rank: int | None = None  # a TensorFlow replica that got no sample in the step


@dataclass(kw_only=True)
class StatisticsOfNothing(Evidence):
    """BatchNorm averaged over replicas without a sample. That is the cause, even if its NaN reached the gradients."""

    cause = "not-finite"
    stage = "buffer"
    certain = True


@dataclass(kw_only=True)
class ReferenceNotFinite(NotFinite):
    """There is nothing to compare with from there on."""

    weight = "undecided"


def find(table: Table) -> Iterator[Evidence]:
    if table.reference_non_finite:
        yield _evidence(ReferenceNotFinite, table.reference_non_finite)
    if not (found := table.non_finite):
        return
    side = table.candidate
    first = next(record for record, steps in enumerate(side.records) if steps[0].step == found.step)
    empty = [place for place, step in enumerate(side.records[first]) if not step.samples]
    ranks = [side.ranks[place] for place in empty]
    if not side.on_tensorflow or not 0 < len(empty) < side.world:
        yield _evidence(NotFinite, found)
    elif broken := non_finite_buffers(side, first, empty[0], side.facts.batchnorm_buffers):
        yield StatisticsOfNothing(step=found.step, record=found.record, ranks=ranks, tensor=broken[0])
    else:
        yield _evidence(NotFinite, found, ranks[0])


def _evidence(kind: type[NotFinite], found: NonFinite, empty_rank: int | None = None) -> NotFinite:
    return kind(
        stage=found.part,
        step=found.step,
        record=found.record,
        ranks=found.ranks,
        tensor=found.tensor,
        loss=found.loss,
        empty_rank=empty_rank,
    )


RULE = Rule(find, (NotFinite, StatisticsOfNothing, ReferenceNotFinite))
