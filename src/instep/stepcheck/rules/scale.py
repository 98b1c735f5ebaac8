"""A gradient with the right direction and the wrong length."""

from collections.abc import Iterator
from dataclasses import dataclass

from instep.stepcheck.evidence import Evidence, Reading, Rule, at
from instep.stepcheck.measure.fits import Count
from instep.stepcheck.measure.table import Table


@dataclass(kw_only=True)
class Scaled(Reading):
    """The ranks' mean gradient is a multiple of the reference's."""

    cause = "gradient-scale"
    stage = "gradient"

    factor: float
    equals: Count | None  # the count that it equals, or one over which it is
    everywhere: bool
    synced: bool  # the ranks agree on their gradient
    same_loss: bool
    collectives: bool  # feed the loss

    @property
    def certain(self) -> bool:
        return self.equals is not None


def find(table: Table) -> Iterator[Evidence]:
    for row in table.rows:
        if factor := row.factor:
            yield Scaled(
                **at(row, factor.gap),
                factor=factor.value,
                equals=factor.equals,
                everywhere=factor.everywhere,
                synced=not row.gradients_apart,
                same_loss=bool(row.losses and row.losses.are_equal),
                collectives=any(step.collectives for step in row.ours),
            )


RULE = Rule(find, (Scaled,))
