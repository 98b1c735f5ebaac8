"""Pairs the operations of two runs, which may be those of two scripts."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from difflib import SequenceMatcher

from instep.records.computation import Computation, Operation

_Key = Callable[[Computation, Operation], Hashable | None]


def _by_weights(run: Computation, operation: Operation) -> Hashable | None:
    """Weights have the same names on both sides, even where modules don't."""
    weights = tuple(filter(None, (run.values[value].weight for value in operation.inputs)))
    return (operation.name, weights) if weights else None


# Each pairs what lies between the pairs of the one before.
_KEYS: tuple[_Key, ...] = (
    _by_weights,
    lambda _, operation: (operation.name, operation.site.module, operation.code),
    lambda _, operation: (operation.name, operation.code),
    lambda _, operation: (operation.name, operation.site.module),
    lambda _, operation: operation.name,
)


def align(ours: Computation, own: range, theirs: Computation, other: range) -> dict[int, int]:
    """For each of our operations in that range that has a partner, the partner's number."""

    def pairs(own: range, other: range, keys: Sequence[_Key]) -> Iterator[tuple[int, int]]:
        if not (own and other and keys):
            return
        left, right = _keyed(ours, own, keys[0]), _keyed(theirs, other, keys[0])
        blocks = SequenceMatcher(None, [key for _, key in left], [key for _, key in right], autojunk=False)
        start, partner_start = own.start, other.start
        for first, second, size in blocks.get_matching_blocks():
            for (number, _), (partner, _) in zip(left[first : first + size], right[second:], strict=False):
                yield from pairs(range(start, number), range(partner_start, partner), keys[1:])
                yield number, partner
                start, partner_start = number + 1, partner + 1
        yield from pairs(range(start, own.stop), range(partner_start, other.stop), keys[1:])

    return dict(pairs(own, other, _KEYS))


def _keyed(run: Computation, numbers: range, key: _Key) -> list[tuple[int, Hashable]]:
    return [(number, found) for number in numbers if (found := key(run, run.operations[number])) is not None]
