"""The weights that a step starts from."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from instep.stepcheck.evidence import Evidence, InTensors, Rule, at
from instep.stepcheck.measure.table import Table


@dataclass(kw_only=True)
class StartApart(InTensors):
    """The ranks begin with different values."""

    cause = "ranks-start-apart"
    stage = "init"
    certain = True


@dataclass(kw_only=True)
class IdleApart(InTensors):
    """The weights that begin apart are never trained, and don't affect the step."""

    cause = "ranks-start-apart"
    stage = "init"
    weight = "note"


@dataclass(kw_only=True)
class ModelsDiffer(Evidence):
    """A tensor has another shape in the reference, or only one side has it."""

    cause = "start-differs"
    stage = "init"

    shape: list[int] | None
    expected: list[int] | None


@dataclass(kw_only=True)
class StartDiffers(InTensors):
    """The ranks agree with each other, but not with the reference."""

    cause = "start-differs"
    stage = "init"


@dataclass(kw_only=True)
class Redrawn(Evidence):
    """No reference could start from the candidate's weights, so both began from noise. An experiment finds this."""

    cause = "start-differs"
    stage = "init"
    weight = "note"

    count: int
    reason: Literal["initialised-in-shards", "unrepeatable"]


def find(table: Table) -> Iterator[Evidence]:
    for row in table.rows:
        if row.idle_apart:
            yield IdleApart(**at(row, row.idle_apart))
        if row.start_apart:
            yield StartApart(**at(row, row.start_apart))
        if one := row.shapes:
            yield ModelsDiffer(
                step=row.step, record=row.record, tensor=one.tensor, shape=one.candidate, expected=one.reference
            )
        if row.start_gap:
            yield StartDiffers(**at(row, row.start_gap))


RULE = Rule(find, (StartApart, IdleApart, ModelsDiffer, StartDiffers))
