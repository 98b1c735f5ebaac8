"""The Keras layer at which the sides part: the first boundary that is crossed by other samples' values."""

from collections import Counter
from collections.abc import Hashable, Sequence

from instep.records.computation import Boundary, Computation
from instep.stepcheck.places import likeness
from instep.stepcheck.places.place import Place

_JUMP = 10  # times the gaps before it: any less may be their growth


def search_layers(ours: Sequence[Computation], theirs: Sequence[Computation], limit: float) -> Place | None:
    own, other = ([_by_key(run) for run in side] for side in (ours, theirs))
    scale, largest, is_backward = None, 0.0, False
    for key, boundary in own[0].items():
        if not all(key in run for run in (*own, *other)):
            return None  # another model, in which the next layer would be blamed for this one
        mine, its = ([run[key].rows for run in side] for side in (own, other))
        if len(mine) != len(its) and mine[0].shape == its[0].shape:  # no samples, and perhaps a rank's own part
            continue
        is_first = not largest or boundary.is_gradient != is_backward  # what goes into the model, or comes back
        if is_backward := boundary.is_gradient:
            scale = scale or likeness.scale_between(mine, its)
            gap = likeness.of_gradients(mine, its, "rows", scale).gap
        else:
            gap = likeness.of_values(mine, its, limit).gap
        if gap > limit:
            layer = boundary.layer if boundary.leaves != is_backward else boundary.parent
            is_sure = layer and not is_first and gap > _JUMP * largest
            return Place(layer, (), "backward" if is_backward else "forward") if is_sure else None
        largest = max(largest, gap, limit / _JUMP**2)
    return None


def _by_key(run: Computation) -> dict[Hashable, Boundary]:
    """The forward passes come first, as a later one's fault can't show in an earlier backward pass."""
    counts: Counter[Hashable] = Counter()
    keyed: dict[Hashable, Boundary] = {}
    for one in sorted(run.boundaries, key=lambda one: one.is_gradient):
        counts[key := (one.layer, one.leaves, one.place, one.is_gradient)] += 1
        keyed[key, counts[key]] = one
    return keyed
