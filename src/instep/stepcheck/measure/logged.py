"""The figures that the script logs, against the reference's."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field, replace

from instep.records.trace import NO_LOADER, PLATEAU, Logged, Pass, RankTrace
from instep.stepcheck.measure import rounding
from instep.stepcheck.sides import Side

_ABOUT_THE_RUN = re.compile(
    r"time|second|_ms\b|per_sec|/s\b|speed|throughput|mfu|flop|memory|\bmem|\beta\b|elapsed|duration|hp_metric"
    r"|(^|[^a-z])(lr|learning.rate|epoch|step|iter(ation)?|rank|world.size|batch.size)s?$"
)
_OF_TRAINING = re.compile(r"train|grad")
_OF_EVALUATION = re.compile(r"(^|[^a-z])(val|valid|validation|eval|test|dev)($|[^a-z])")
_OF_QUALITY = re.compile(r"loss|acc|auc|auroc|f1|ppl|perplexity|precision|recall|mse|mae|bleu|iou|error")
LIMIT = rounding.OF_A_VALUE / 5

Key = tuple[str, int, int]  # name, step, which occurrence in that step


@dataclass(frozen=True)
class FigureGap:
    """The first value under one name that is not the reference's."""

    entry: Logged  # rank 0's
    expected: float
    of_evaluation: bool
    of_quality: bool  # by its name; another figure may be a timing
    # The rest is about an evaluation.
    only_on_rank_0: bool = False
    ranks_apart: bool = False
    sharded: bool = False
    samples: tuple[int, int] = (0, 0)  # that the ranks evaluated, and the reference
    equals_rank_0s_shard: bool = False  # known once the reference has evaluated that shard alone


@dataclass(frozen=True)
class Figures:
    gaps: dict[str, FigureGap] = field(default_factory=dict)
    matched: set[str] = field(default_factory=set)
    skipped: set[str] = field(default_factory=set)  # as the two sides did not evaluate the same samples
    shortened: set[str] = field(default_factory=set)  # loaders whose shortening may be why

    @property
    def of_evaluations(self) -> dict[str, FigureGap]:
        return {name: gap for name, gap in self.gaps.items() if gap.of_evaluation}


def compare_figures(candidate: Side, reference: Side, *, ignored: set[str], only: Collection[str] | None) -> Figures:
    """`only` names the figures of evaluations that differed in an earlier run too; no others count."""
    result = Figures()
    ranks, expected = [_values(trace) for trace in candidate.traces], _values(reference.traces[0])
    ours, references = _evaluations(candidate), _evaluations(reference)
    comparable: dict[int, bool] = {}
    for key, entry in ranks[0].items():
        name = entry.name
        if key not in expected or name in ignored or name in result.gaps or _ABOUT_THE_RUN.search(name.lower()):
            continue
        theirs, others = expected[key].value, [rank[key].value for rank in ranks[1:] if key in rank]
        gap = FigureGap(entry, theirs, _is_evaluation(candidate, entry), bool(_OF_QUALITY.search(name.lower())))
        if gap.of_evaluation and entry.step not in comparable:
            comparable[entry.step] = _same_samples(candidate, ours[entry.step], references[entry.step], result)
        if _close(entry.value, theirs):
            result.matched.add(name)
        elif not math.isfinite(entry.value) and not math.isfinite(theirs):
            continue
        elif not gap.of_evaluation:
            if candidate.world > 1 and gap.of_quality:
                result.gaps[name] = gap
        elif not comparable[entry.step]:
            result.skipped.add(name)
        elif only is None or name in only:
            result.gaps[name] = replace(
                gap,
                only_on_rank_0=not others,
                ranks_apart=any(not _close(value, entry.value) for value in others),
                sharded=_is_sharded(ours[entry.step]),
                samples=(len(_marks(ours[entry.step])), len(_marks(references[entry.step]))),
            )
    return replace(result, matched=result.matched - {*result.gaps, *result.skipped})


def against_one_shard(figures: Figures, candidate: Side, shard: Side) -> Figures:
    """`shard` is a reference that evaluated only what the candidate's rank 0 did."""
    ours, theirs = _values(candidate.traces[0]), _values(shard.traces[0])
    same = {key[0] for key in ours.keys() & theirs.keys()} - unsteady(candidate, shard)
    equal = {name: replace(gap, equals_rank_0s_shard=name in same) for name, gap in figures.of_evaluations.items()}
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


def _close(ours: float, theirs: float) -> bool:
    """Figures that a logger has rounded may differ in their last digit."""
    digits = next((d for d in (3, 4) if round(ours, d) == ours != round(ours, d - 1) and round(theirs, d) == theirs), 6)
    return math.isclose(ours, theirs, rel_tol=LIMIT, abs_tol=1.01 * 10**-digits)


def _is_evaluation(side: Side, entry: Logged) -> bool:
    name = entry.name.lower()
    if _OF_EVALUATION.search(name) or not entry.evaluated or _OF_TRAINING.search(name):
        return bool(_OF_EVALUATION.search(name))
    # A neutral name after an evaluation: it is the training's if the recorded losses give it, or it is a count.
    losses = [step.loss or 0.0 for step in side.traces[0].steps if step.step < entry.step and step.epoch == entry.epoch]
    of_training = [losses[-1], sum(losses), sum(losses) / len(losses)] if losses else []
    is_count = entry.value == round(entry.value) and entry.value > 1 if math.isfinite(entry.value) else False
    return not is_count and not any(math.isclose(entry.value, value, rel_tol=1e-4) for value in of_training)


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


def _same_samples(side: Side, ours: list[list[Pass]], theirs: list[list[Pass]], result: Figures) -> bool:
    if side.facts.random_evaluation:
        return False
    seen, expected = set(_marks(ours)), set(_marks(theirs))
    if seen == expected:
        return True
    shortened = {one.loader for passes in ours for one in passes if one.dropped}
    result.shortened.update(one.loader for passes in ours for one in passes if 0 < one.dropped <= 2000)
    whole = all(one.finished for passes in (*ours, *theirs) for one in passes)
    return not shortened and whole and bool(seen) and seen < expected  # a part of the data is a fault to be named
