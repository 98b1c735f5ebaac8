"""What the ranks' looks at one optimizer show. With no reference, only ranks that must agree can be blamed."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from instep.records.looks import Look, Seen, Summary

LIMIT = 1e-5  # of a copy's gap, over the weight's norm. Healthy copies mostly agree in every bit
LOOKS_TO_PROVE_COPIES = 3
LOOKS_TO_PROVE_ONE_BATCH = 2

Ranks = tuple[int, ...]
_Item = TypeVar("_Item")
Kind = Literal[
    "not-finite",
    "skipping",
    "start-apart",
    "gradients",
    "weights",
    "rates",
    "same-batches",
    "same-share",
    "other-seeds",
]


@dataclass(frozen=True, kw_only=True)
class Fault:
    kind: Kind
    step: int  # of the look that showed it
    since: int | None  # that of the look before
    ranks: Ranks
    tensors: tuple[str, ...] = ()
    values: tuple[float, ...] = ()  # the gap, or the figures that differ


@dataclass
class Series:
    """One optimizer, from look to look."""

    steps: list[int] = field(default_factory=list)
    last_steps: dict[int, int] = field(default_factory=dict)  # by rank
    names: set[str] = field(default_factory=set)
    copied: set[str] = field(default_factory=set)  # of which copies were compared
    compared: set[str] = field(default_factory=set)  # of "rates", "batches" and "shuffles"
    parts_by_design: str = ""
    _proven: dict[str, set[Ranks]] = field(default_factory=lambda: defaultdict(set))
    _alike: Counter[tuple[str, Ranks]] = field(default_factory=Counter)
    _one_batch: Counter[Ranks] = field(default_factory=Counter)
    _never_finite: set[str] = field(default_factory=set)
    _has_parted: bool = False

    @property
    def ranks(self) -> set[int]:
        return set(self.last_steps)

    @property
    def fallen_silent(self) -> set[int]:
        """Missing from the last look alone means little: the job may have been ended during it."""
        return {rank for rank, step in self.last_steps.items() if step < min(self.steps[-2:])}

    def judge(self, looks: Sequence[Look]) -> list[Fault]:
        """Takes the ranks' looks at one step."""
        looks = sorted(looks, key=lambda look: look.rank)
        self.parts_by_design = max(self.parts_by_design, *(look.parts_by_design for look in looks))
        copies = self._copies(looks)
        faults = list(self._not_finite(looks))
        self._has_parted |= bool(faults)
        if not self.parts_by_design:
            rates = list(self._rates(looks, {ranks for groups in copies.values() for ranks in groups}))
            self._has_parted |= bool(rates)  # drift follows from these
            faults += [*rates, *self._drift(looks, copies)]
        shuffles, batches = list(self._shuffles(looks)), list(self._batches(looks))
        self.steps += [looks[0].step] * (looks[0].step not in self.steps[-8:])
        self.last_steps |= {look.rank: look.step for look in looks}
        self.names |= {name for look in looks for name in look.tensors}
        return faults + (shuffles or batches)

    def _fault(
        self, kind: Kind, step: int, ranks: Iterable[int], tensors: Iterable[str] = (), values: Iterable[float] = ()
    ) -> Fault:
        since = max((earlier for earlier in self.steps[-8:] if earlier < step), default=None)
        return Fault(
            kind=kind, step=step, since=since, ranks=tuple(sorted(ranks)), tensors=tuple(tensors), values=tuple(values)
        )

    def _copies(self, looks: Sequence[Look]) -> dict[str, set[Ranks]]:
        """Those that a wrapper promises, and those that have had the same values and gradients for a while."""
        holders: dict[str, list[tuple[int, Seen]]] = defaultdict(list)
        for look in looks:
            for name, seen in look.tensors.items():
                holders[name].append((look.rank, seen))
        found, alike = {}, Counter[tuple[str, Ranks]]()
        for name, held in holders.items():
            promised = _groups(held, lambda each: each[1].copies or None)
            learning = [(rank, seen) for rank, seen in held if not seen.copies and seen.gradient and seen.gradient[0]]
            for group in _groups(learning, lambda each: each[1]):
                key = name, tuple(rank for rank, _ in group)
                alike[key] = self._alike[key] + 1
                if alike[key] == LOOKS_TO_PROVE_COPIES:
                    self._proven[name].add(key[1])
            found[name] = {tuple(rank for rank, _ in group) for group in promised} | self._proven.get(name, set())
        self._alike = alike
        return found

    def _not_finite(self, looks: Sequence[Look]) -> Iterator[Fault]:
        if skipping := [look.rank for look in looks if look.skips_every_step]:
            yield self._fault("skipping", looks[0].step, skipping)
        broken = [
            (look.rank, name, seen)
            for look in looks
            for name, seen in look.tensors.items()
            if not math.isfinite(seen.values[0])
        ]
        # A mask of infinities, or memory that nothing uses.
        if not any(look.loss is not None and math.isnan(look.loss) for look in looks):
            self._never_finite |= {
                name
                for _, name, seen in broken
                if name not in self.names and not (seen.gradient and math.isnan(seen.gradient[0]))
            }
        if broken := [each for each in broken if each[1] not in self._never_finite]:
            names = dict.fromkeys(name for _, name, _ in broken)
            yield self._fault("not-finite", looks[0].step, {rank for rank, _, _ in broken}, names)

    def _drift(self, looks: Sequence[Look], copies: dict[str, set[Ranks]]) -> Iterator[Fault]:
        tensors, apart = {look.rank: look.tensors for look in looks}, []
        for name, groups in copies.items():
            for ranks in groups:
                held = {rank: tensors[rank][name] for rank in ranks if name in tensors.get(rank, ())}
                if len(held) > 1:
                    self.copied.add(name)
                    if (gap := _gap([seen.values for seen in held.values()])) > LIMIT:
                        apart.append((gap, name, held))
        if apart and not self._has_parted:
            self._has_parted = True
            apart.sort(key=lambda each: -each[0])
            gradients = ([seen.gradient for seen in held.values() if seen.gradient] for _, _, held in apart)
            is_unreduced = any(len(each) > 1 and _gap(each) > LIMIT for each in gradients)
            kind: Kind = "start-apart" if looks[0].step == 0 else "gradients" if is_unreduced else "weights"
            gap, _, held = apart[0]
            odd = _odd_ones({rank: seen.values for rank, seen in held.items()})
            yield self._fault(kind, looks[0].step, odd, dict.fromkeys(name for _, name, _ in apart), [gap])

    def _rates(self, looks: Sequence[Look], holders: set[Ranks]) -> Iterator[Fault]:
        rates = {look.rank: tuple(look.rates) for look in looks if look.rates}
        replicas = {tuple(look.rank for look in group) for group in _groups(looks, lambda look: look.replicas or None)}
        for ranks in sorted(holders | replicas):
            if len(own := {rank: rates[rank] for rank in ranks if rank in rates}) < 2:
                continue
            self.compared.add("rates")
            for group in zip(*own.values(), strict=False):
                if max(group) - min(group) > LIMIT * max(group):
                    yield self._fault("rates", looks[0].step, _odd_ones(own), values=(min(group), max(group)))
                    return

    def _batches(self, looks: Sequence[Look]) -> Iterator[Fault]:
        """Ranks that cut a sequence or complete a prompt read one batch too, but get different losses from it."""
        reading = [look for look in looks if look.replicas and look.batch is not None and look.loss is not None]
        if _groups(reading, lambda look: look.replicas):
            self.compared.add("batches")
        same = _groups(reading, lambda look: (look.replicas, look.batch, look.loss))
        groups = [tuple(look.rank for look in group) for group in same]
        self._one_batch = Counter({ranks: self._one_batch[ranks] + 1 for ranks in groups})
        for ranks in [ranks for ranks in groups if self._one_batch[ranks] >= LOOKS_TO_PROVE_ONE_BATCH][:1]:
            yield self._fault("same-batches", looks[0].step, ranks)

    def _shuffles(self, looks: Sequence[Look]) -> Iterator[Fault]:
        passes = [(look.rank, shuffle) for look in looks for shuffle in look.shuffles]
        for group in _groups(passes, lambda each: (each[1].samples, each[1].number)):
            self.compared.add("shuffles")
            seeds = {rank: shuffle.seed for rank, shuffle in group if shuffle.seed is not None}
            if len(set(seeds.values())) > 1:
                ends = min(seeds.values()), max(seeds.values())
                yield self._fault("other-seeds", looks[0].step, _odd_ones(seeds), values=ends)
            elif twins := _groups(group, lambda each: each[1].share):
                ranks = (rank for rank, _ in twins[0])
                yield self._fault("same-share", looks[0].step, ranks, values=[twins[0][0][1].share])


def _groups(items: Iterable[_Item], key: Callable[[_Item], Hashable]) -> list[list[_Item]]:
    """Of two or more that share a key other than None."""
    found: dict[Hashable, list[_Item]] = defaultdict(list)
    for item in items:
        found[key(item)].append(item)
    return [group for shared, group in found.items() if shared is not None and len(group) > 1]


def _gap(summaries: Sequence[Summary]) -> float:
    """About the distance between the tensors, over their norm."""
    norm = max(summary[0] for summary in summaries)
    return max(max(column) - min(column) for column in zip(*summaries, strict=True)) / norm if norm else 0.0


def _odd_ones(values: dict[int, _Item]) -> list[int]:
    """Those that differ from the majority, or all where there is none."""
    usual, count = Counter(values.values()).most_common(1)[0]
    return [rank for rank, value in values.items() if value != usual or 2 * count <= len(values)]
