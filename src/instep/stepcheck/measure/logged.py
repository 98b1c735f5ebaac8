"""The figures that the script logs, against the reference's. A figure is known by what moves it, not by its name."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Literal

from instep.records.trace import NO_LOADER, PLATEAU, Logged, Pass, RankTrace
from instep.stepcheck.measure import rounding
from instep.stepcheck.sides import Side

LIMIT = rounding.OF_A_VALUE / 5
_MOST_RUN_WHOLE = 2000  # batches of an evaluation

Key = tuple[str, int, int]  # name, step, which occurrence in that step
Source = Literal["loss", "evaluation", "unknown"]  # rank 0's training loss, an evaluation's predictions, or anything


@dataclass(frozen=True)
class FigureGap:
    """The first value under one name that is not the reference's."""

    entry: Logged  # rank 0's
    expected: float
    source: Source
    only_on_rank_0: bool
    ranks_apart: bool
    sharded: bool  # the evaluation before it
    samples: tuple[int, int]  # that the ranks evaluated, and the reference
    shaken: bool = False  # the values are those of a shaken evaluation, as the plain ones showed nothing
    equals_rank_0s_shard: bool = False  # known once the reference has evaluated that shard alone
    untold: bool = False  # the reference evaluated larger batches than its script asked for

    @property
    def is_in_doubt(self) -> bool:
        """The script may divide by its batch size, and nothing else shows that the figure is one rank's."""
        return self.untold and not (self.ranks_apart or self.equals_rank_0s_shard)


@dataclass(frozen=True)
class Figures:
    gaps: dict[str, FigureGap] = field(default_factory=dict)
    matched: set[str] = field(default_factory=set)
    # The same on both sides, which proves nothing: zero throughout, or logged with no collective since a sharded pass.
    unproven: set[str] = field(default_factory=set)
    skipped: set[str] = field(default_factory=set)  # as the two sides did not evaluate the same samples
    shortened: set[str] = field(default_factory=set)  # evaluation loaders that could be run whole

    def of(self, *sources: Source) -> dict[str, FigureGap]:
        return {name: gap for name, gap in self.gaps.items() if gap.source in sources}

    def without(self, names: set[str]) -> "Figures":
        gaps = {name: gap for name, gap in self.gaps.items() if name not in names}
        return replace(self, gaps=gaps, unproven=self.unproven - names, skipped=self.skipped - names)


def compare_figures(candidate: Side, reference: Side) -> Figures:
    result, coarse = Figures(), candidate.is_coarse or reference.is_coarse
    ranks, expected = [_values(trace) for trace in candidate.traces], _values(reference.traces[0])
    ours, references = _evaluations(candidate), _evaluations(reference)
    sharded = {step: any(passes) and _is_sharded(passes) for step, passes in ours.items()}
    comparable: dict[int, bool] = {}
    proven: set[str] = set()
    untold = candidate.on_tensorflow and bool(reference.facts.enlarged)
    for key, entry in ranks[0].items():
        name, step = entry.name, entry.step
        if key not in expected or name in result.gaps:
            continue
        theirs, others = expected[key].value, [rank[key].value for rank in ranks[1:] if key in rank]
        if _close(entry.value, theirs, coarse) or not (math.isfinite(entry.value) or math.isfinite(theirs)):
            result.matched.add(name)
            is_unreduced = not entry.collectives and entry.source != "keras"
            if entry.evaluated and sharded.get(step) and (is_unreduced or not entry.value):
                result.unproven.add(name)
            else:
                proven.add(name)
            continue
        source = _source(candidate, entry)
        if source != "loss" and step not in comparable:
            comparable[step] = _same_samples(candidate, ours[step], references[step], result, untold)
        if source != "loss" and not comparable[step]:
            result.skipped.add(name)
            continue
        result.gaps[name] = FigureGap(
            entry=entry,
            expected=theirs,
            source=source,
            only_on_rank_0=not others,
            ranks_apart=any(not _close(value, entry.value) for value in others),
            sharded=_is_sharded(ours[step]),
            samples=(len(_marks(ours[step])), len(_marks(references[step]))),
            untold=untold,
        )
    if untold:  # its epochs may end at other steps
        paired = {key[0] for key in ranks[0].keys() & expected.keys()}
        result.skipped.update(entry.name for entry in ranks[0].values() if entry.evaluated and entry.name not in paired)
    doubted = {*result.gaps, *result.skipped}
    unproven = result.unproven - proven - doubted
    return replace(result, matched=result.matched - doubted - unproven, unproven=unproven)


def after_shaking(figures: Figures, plain: Side, candidate: Side, reference: Side) -> Figures:
    """The last two repeat a pair with other predictions in their evaluations. `plain` is a side of that pair.

    A figure that moves with them is an evaluation's, and its gap counts if it is still there.
    """
    moved, shaken = _moved_by_predictions(plain, reference), compare_figures(candidate, reference)
    gaps, cleared = dict(figures.gaps), set()
    for name in [*figures.of("unknown", "evaluation"), *sorted(figures.unproven)]:
        before = figures.gaps.get(name)
        if name not in moved and not (before and before.source == "evaluation"):
            continue
        if again := shaken.gaps.get(name):
            gaps[name] = replace(before or again, source="evaluation", shaken=before is None)
        elif name not in shaken.skipped:
            cleared.add(name)
    # What is not zero and follows no prediction, such as a rate, was the same on both sides, and that is all.
    cleared |= {entry.name for entry in plain.traces[0].logged if entry.value} & figures.unproven - set(gaps)
    result = replace(figures, gaps=gaps, unproven=figures.unproven - set(gaps)).without(cleared)
    return replace(result, matched=figures.matched | cleared)


def of_evaluations(figures: Figures, plain: Side, shaken: Side) -> Figures:
    """Where only one side can be run again: marks the gaps in the figures that move with its predictions."""
    moved = _moved_by_predictions(plain, shaken) & set(figures.of("unknown"))
    return replace(figures, gaps=figures.gaps | {n: replace(figures.gaps[n], source="evaluation") for n in moved})


def _moved_by_predictions(plain: Side, shaken: Side) -> set[str]:
    """Nothing, if shaking has reached the training, as through a teacher."""
    losses = [
        (plain.loss(at) or 0.0, shaken.loss(at) or 0.0) for at in range(min(len(plain.records), len(shaken.records)))
    ]
    return unsteady(plain, shaken) if all(_close(*both, plain.is_coarse) for both in losses) else set()


def against_one_shard(figures: Figures, candidate: Side, shard: Side) -> Figures:
    """`shard` is a reference that evaluated only what the candidate's rank 0 did."""
    ours, theirs = _values(candidate.traces[0]), _values(shard.traces[0])
    same = {key[0] for key in ours.keys() & theirs.keys()} - unsteady(candidate, shard)
    equal = {name: replace(gap, equals_rank_0s_shard=name in same) for name, gap in figures.of("evaluation").items()}
    return replace(figures, gaps=figures.gaps | equal)


def unsteady(one: Side, other: Side) -> set[str]:
    """The names under which the two logged any different value."""
    ours, theirs = _values(one.traces[0]), _values(other.traces[0])
    return {key[0] for key in ours.keys() & theirs.keys() if not _close(ours[key].value, theirs[key].value)}


def _values(trace: RankTrace) -> dict[Key, Logged]:
    seen: Counter[tuple[str, int]] = Counter()
    found = {}
    for entry in (entry for entry in trace.logged if entry.source != PLATEAU):
        found[entry.name, entry.step, seen[entry.name, entry.step]] = entry
        seen[entry.name, entry.step] += 1
    return found


def _close(ours: float, theirs: float, coarse: bool = False) -> bool:
    """Figures that a logger has rounded may differ in their last digit."""
    digits = next((d for d in (3, 4) if round(ours, d) == ours != round(ours, d - 1) and round(theirs, d) == theirs), 6)
    limit = LIMIT * (rounding.IN_HALF_PRECISION if coarse else 1)
    return math.isclose(ours, theirs, rel_tol=limit, abs_tol=1.01 * 10**-digits)


def _source(side: Side, entry: Logged) -> Source:
    if entry.source == "keras" and entry.evaluated:  # Keras says which figures are its evaluation's
        return "evaluation"
    latest = [step for step in reversed(side.traces[0].steps) if step.step <= entry.step and step.loss is not None]
    # A loss may be logged before its step has ended, and as it was before it was divided for accumulation.
    for steps in (latest, [step for step in latest if step.step < entry.step]):
        sums = list(accumulate(step.loss or 0.0 for step in steps))
        running = [
            total / by for count, total in enumerate(sums, 1) for by in (1, count, count * steps[0].backwards or 1)
        ]
        if any(math.isclose(entry.value, value, rel_tol=1e-6) for value in running):
            return "loss"
    return "unknown"


def _evaluations(side: Side) -> dict[int, list[list[Pass]]]:
    """By step and rank, the latest evaluation's passes. Loaders tell more than the model's inputs."""
    found: dict[int, list[list[Pass]]] = defaultdict(lambda: [[] for _ in side.traces])
    for rank, trace in enumerate(side.traces):
        trained = {one.loader for one in trace.passes if one.training}
        # A glance at the training's loader, or an epoch that the budget cut off, is no evaluation.
        passes = [one for one in trace.passes if not one.training and (one.finished or one.loader not in trained)]
        passes = [one for one in passes if one.fingerprints]
        for step in {entry.step for entry in side.traces[0].logged}:
            latest = max((one.first_step for one in passes if one.first_step <= step), default=None)
            then = [one for one in passes if one.first_step == latest]
            found[step][rank] = [one for one in then if one.loader != NO_LOADER] or then
    return found


def _marks(ranks: list[list[Pass]]) -> list[int]:
    return [mark for passes in ranks for one in passes for batch in one.fingerprints for mark in batch]


def _is_sharded(ranks: list[list[Pass]]) -> bool:
    return not any(ranks) or set(_marks(ranks[:1])) != set(_marks(ranks)) or not all(ranks)


def _same_samples(side: Side, ours: list[list[Pass]], theirs: list[list[Pass]], result: Figures, untold: bool) -> bool:
    if side.facts.random_evaluation or (side.on_tensorflow and side.facts.unmatched_draws):
        return False
    seen, expected = set(_marks(ours)), set(_marks(theirs))
    shortened = {one.loader for passes in ours for one in passes if one.dropped}
    result.shortened.update(one.loader for passes in ours for one in passes if 0 < one.dropped <= _MOST_RUN_WHOLE)
    if seen == expected:
        # A script that cuts a sampler's padding off at the data set's length can't, in a shortened pass.
        return not shortened or len(_marks(ours)) == len(_marks(theirs)) or not _is_sharded(ours)
    whole = all(one.finished for passes in (*ours, *theirs) for one in passes)
    return not (shortened or untold) and whole and bool(seen) and seen < expected  # a part is a fault to be named
