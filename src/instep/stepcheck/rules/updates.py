"""Weights that don't change as the reference's do."""

from collections.abc import Iterator
from dataclasses import dataclass

from instep.stepcheck.evidence import Evidence, InTensors, Rule, at
from instep.stepcheck.measure.table import Table


@dataclass(kw_only=True)
class NotHeld(Evidence):
    """Tensors get a gradient, but no optimizer holds them."""

    cause = "not-updated"
    stage = "update"

    count: int


@dataclass(kw_only=True)
class Unchanged(InTensors):
    """The optimizer holds them, and changes nothing."""

    cause = "not-updated"
    stage = "update"


@dataclass(kw_only=True)
class UpdateDiffers(InTensors):
    """The same gradient gives another update."""

    cause = "update-differs"
    stage = "update"

    optimizers: tuple[str, str]  # the candidate's, and the reference's
    settings: dict[str, tuple[float, float]]  # those that differ, likewise


@dataclass(kw_only=True)
class MovedOtherwise(Evidence):
    """After the optimizer's step, the script changes the weights on some rank or side only."""

    cause = "update-differs"
    stage = "update"


@dataclass(kw_only=True)
class UpdatesApart(InTensors):
    """The ranks make different updates from the same gradient."""

    cause = "update-differs"
    stage = "update"


@dataclass(kw_only=True)
class ChangedApart(Evidence):
    """Several ranks compute with a model that no optimizer holds, and change it differently."""

    cause = "update-differs"
    stage = "update"
    certain = True

    model: str
    unchanged_on: list[int]


def find(table: Table) -> Iterator[Evidence]:
    # Not every optimizer's update is proportional to its rate.
    comparable = table.rates.factor is None
    if one := table.unoptimized:
        yield ChangedApart(
            step=one.step,
            ranks=one.ranks,
            tensor=one.tensors[0],
            model=one.model,
            unchanged_on=one.unchanged_on,
        )
    for row in table.rows:
        if row.unheld:
            names, ranks = row.unheld.tensors, row.unheld.ranks
            yield NotHeld(step=row.step, record=row.record, ranks=ranks, tensor=names[0], count=len(names))
        if row.moved:
            last = table.rows[row.record - 1].step
            yield MovedOtherwise(step=last, record=row.record, ranks=row.moved.ranks, tensor=row.moved.tensor)
        if row.updates_apart and not row.update_gap:
            yield UpdatesApart(**at(row, row.updates_apart))
        if not (found := row.update_gap):
            continue
        if found.is_zero:
            yield Unchanged(**at(row, found.gap))
        elif found.recurs and comparable:
            ours, theirs = row.ours[found.gap.ranks[0]], row.theirs[0]
            settings = {
                name: (values[0], theirs.settings[name][0])
                for name, values in ours.settings.items()
                if name != "initial_lr" and theirs.settings.get(name, values) != values
            }
            yield UpdateDiffers(**at(row, found.gap), optimizers=(ours.optimizer, theirs.optimizer), settings=settings)


RULE = Rule(find, (NotHeld, Unchanged, UpdateDiffers, MovedOtherwise, UpdatesApart, ChangedApart))
