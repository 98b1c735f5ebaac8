"""Adds the sketches of the ranks' pieces up to those of whole tensors, so that two rank counts can be compared."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from instep.probe.checkpoints import RESTORED, Places, Sketches, gap


@dataclass
class Whole:
    shape: list[int] | None  # None if the ranks' parts have no known place in one tensor
    copies: list[list[float]]  # a sketch for each set of ranks that holds all of it

    @property
    def is_one_tensor(self) -> bool:
        """Parts that a script has cut by hand look like copies, but for their values."""
        return self.shape is not None and all(gap(copy, self.copies[0]) <= RESTORED for copy in self.copies)

    def matches(self, other: "Whole | None", limit: float = RESTORED) -> bool:
        return other is not None and all(gap(self.copies[0], copy) <= limit for copy in other.copies)


Wholes = dict[str, Whole]


def assembled(ranks: Iterable[tuple[Sketches, Places]]) -> Wholes:
    pieces: dict[str, dict[int, list[list[float]]]] = defaultdict(lambda: defaultdict(list))
    shapes: dict[str, list[list[int] | None]] = defaultdict(list)
    for sketches, places in ranks:
        for name, sketch in sketches.items():
            piece, *shape = places.get(name, [0])
            pieces[name][piece].append(sketch)
            shapes[name].append(shape if name in places else None)
    found = {}
    for name, holders in pieces.items():
        sets = ([held[number % len(held)] for held in holders.values()] for number in range(_most(holders)))
        is_placed = all(shape == shapes[name][0] for shape in shapes[name]) and (len(holders) == 1 or 0 not in holders)
        copies = [[sum(column) for column in zip(*sketches, strict=True)] for sketches in sets]
        found[name] = Whole(shapes[name][0] if is_placed else None, copies)
    return found


def unplaced(ours: Wholes, theirs: Wholes) -> list[str]:
    """The weights that can't be paired. If the names differ, one name need not mean one tensor."""
    if odd := [name for name in ours | theirs if name not in ours or name not in theirs]:
        return odd
    return [name for name, whole in ours.items() if not whole.is_one_tensor or whole.shape != theirs[name].shape]


def _most(holders: dict[int, list[list[float]]]) -> int:
    return max(map(len, holders.values()))
