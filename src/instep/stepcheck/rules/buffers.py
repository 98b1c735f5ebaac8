"""Running state that depends on how the batch is split."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from instep.stepcheck.evidence import UNEXPLAINED, Evidence, InTensors, Rule, at
from instep.stepcheck.measure.table import Table


@dataclass(kw_only=True)
class BuffersDiffer(InTensors):
    """They differ from the reference's."""

    cause = "buffer-differs"
    stage = "buffer"


@dataclass(kw_only=True)
class NotSynchronized(InTensors):
    """Keras' BatchNormalization ignores synchronized=True, which moves the loss and the gradients too."""

    cause = "buffer-differs"
    stage = "buffer"
    explains = UNEXPLAINED

    statistic: str
    masked: bool


@dataclass(kw_only=True)
class StatisticsPerRank(Evidence):
    """A normalisation layer takes its statistics over each rank's own samples."""

    cause = "batchnorm-per-rank"
    stage = "buffer"
    weight = "note"

    layer: Literal["BatchNorm", "InstanceNorm"]


def find(table: Table) -> Iterator[Evidence]:
    side, facts = table.candidate, table.candidate.facts
    for row in table.rows:
        if not (found := row.buffer_gap):
            continue
        if side.on_tensorflow and (apart := found.synchronized_apart):
            yield NotSynchronized(**at(row, found.gap), statistic=apart[0], masked=facts.masked_batchnorm)
        else:
            yield BuffersDiffer(**at(row, found.gap))
    if side.readers.world > 1 and side.records and (facts.batchnorm or facts.instancenorm):
        yield StatisticsPerRank(
            step=0,
            ranks=side.ranks,
            tensor=next(iter(side.statistics_per_rank), None),
            layer="BatchNorm" if facts.batchnorm else "InstanceNorm",
        )


RULE = Rule(find, (BuffersDiffer, NotSynchronized, StatisticsPerRank))
