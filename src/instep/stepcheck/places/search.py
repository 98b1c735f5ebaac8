"""From both sides' computations of one step to a place, or to none: it is never guessed."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from instep.records.computation import Computation, Rows, Site
from instep.stepcheck.measure import rounding
from instep.stepcheck.places.backward import BackwardSearch
from instep.stepcheck.places.forward import ForwardSearch
from instep.stepcheck.places.layers import search_layers
from instep.stepcheck.places.likeness import folded
from instep.stepcheck.places.paired import Paired
from instep.stepcheck.places.place import Place


def search(
    ours: Sequence[Computation],
    theirs: Sequence[Computation],
    differing: Collection[str],
    *,
    same_code: bool,
    coarse: bool = False,
    is_scaled: bool = False,
    is_split: bool = False,
) -> Place | None:
    """`differing`: the weights whose gradients do. `is_scaled`: all by one factor."""
    limit = rounding.OF_AN_ACTIVATION * (rounding.IN_HALF_PRECISION if coarse else 1)
    if ours[0].boundaries:
        return search_layers(ours, theirs, limit)
    paired = Paired(ours, theirs, limit)
    if not paired.are_comparable:
        return None
    forward = ForwardSearch(paired, same_code, is_split)
    if forward.differs(forward.losses):
        return forward.towards(forward.losses)
    if is_split:  # the rest takes each rank's loss and gradient for a replica's
        return None
    if place := forward.share_of_the_loss():  # which is right in a script that adds the gradients up too
        return place if is_scaled else None
    return BackwardSearch(paired, forward).from_the_weights(differing)


def for_storing(run: Computation) -> Computation:
    """Small, without paths, and only to be compared with another that is treated so."""

    def fold(rows: Rows | None) -> Rows | None:
        return rows and folded(rows)

    operations = [
        replace(one, site=Site(one.site.module), gradients={key: folded(rows) for key, rows in one.gradients.items()})
        for one in run.operations
    ]
    values = [replace(one, rows=fold(one.rows), gradient=fold(one.gradient)) for one in run.values]
    boundaries = [replace(one, rows=folded(one.rows)) for one in run.boundaries]
    return replace(run, values=values, operations=operations, hooks={}, boundaries=boundaries)


def like_a_stored_one(run: Computation) -> Computation:
    """With its lines."""
    stored = for_storing(run)
    operations = [replace(one, site=own.site) for one, own in zip(stored.operations, run.operations, strict=True)]
    return replace(stored, operations=operations, hooks=run.hooks)
