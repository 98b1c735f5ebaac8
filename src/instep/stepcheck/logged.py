"""Compares the values that the script logs."""

import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from instep.records.results import Finding
from instep.records.trace import NO_LOADER, PLATEAU, Logged, Pass, RankTrace
from instep.stepcheck import rounding
from instep.stepcheck.sides import Side

_ABOUT_THE_RUN = re.compile(
    r"time|second|_ms\b|per_sec|/s\b|speed|throughput|mfu|flop|memory|\bmem|\beta\b|elapsed|duration|hp_metric"
    r"|(^|[^a-z])(lr|learning.rate|epoch|step|iter(ation)?|rank|world.size|batch.size)s?$"
)
_OF_TRAINING = re.compile(r"train|grad")
_OF_EVALUATION = re.compile(r"(^|[^a-z])(val|valid|validation|eval|test|dev)($|[^a-z])")
_OF_QUALITY = re.compile(r"loss|acc|auc|auroc|f1|ppl|perplexity|precision|recall|mse|mae|bleu|iou|error")

Key = tuple[str, int, int]  # name, step, which occurrence in that step


@dataclass
class LoggedComparison:
    findings: list[Finding] = field(default_factory=list)
    matched: set[str] = field(default_factory=set)
    skipped: set[str] = field(default_factory=set)  # as the two sides did not evaluate the same samples
    shortened: set[str] = field(default_factory=set)  # loaders whose shortening may be why
    differing: set[str] = field(default_factory=set)  # names of evaluation figures
    may_be_one_shard: bool = False  # only an evaluation of rank 0's shard can tell
    may_be_timings: bool = False


def values(trace: RankTrace) -> dict[Key, Logged]:
    seen: Counter[tuple[str, int]] = Counter()
    found = {}
    for entry in (entry for entry in trace.logged if entry.source != PLATEAU):
        found[entry.name, entry.step, seen[entry.name, entry.step]] = entry
        seen[entry.name, entry.step] += 1
    return found


def close(ours: float, theirs: float) -> bool:
    """Figures that a logger has rounded may differ in their last digit."""
    digits = next((d for d in (3, 4) if round(ours, d) == ours != round(ours, d - 1) and round(theirs, d) == theirs), 6)
    return math.isclose(ours, theirs, rel_tol=rounding.OF_A_VALUE / 5, abs_tol=1.01 * 10**-digits)


def compare(candidate: Side, reference: Side, *, ignored: set[str], only: set[str] | None) -> LoggedComparison:
    """`only` names the figures that differed in an earlier run too; no others count."""
    result = LoggedComparison()
    ranks, expected = [values(trace) for trace in candidate.traces], values(reference.traces[0])
    by_name: dict[str, Finding] = {}
    ours, references = _evaluations(candidate), _evaluations(reference)
    comparable: dict[int, bool] = {}
    for key, entry in ranks[0].items():
        name = entry.name
        if key not in expected or name in ignored or name in by_name or _ABOUT_THE_RUN.search(name.lower()):
            continue
        theirs, others = expected[key].value, [rank[key].value for rank in ranks[1:] if key in rank]
        is_evaluation = _is_evaluation(candidate, entry)
        if is_evaluation and entry.step not in comparable:
            comparable[entry.step] = _same_samples(candidate, ours[entry.step], references[entry.step], result)
        if close(entry.value, theirs):
            result.matched.add(name)
        elif not math.isfinite(entry.value) and not math.isfinite(theirs):
            continue
        elif not is_evaluation:
            if candidate.world > 1 and _OF_QUALITY.search(name.lower()):
                by_name[name] = _finding(candidate, entry, theirs, "metric-not-reduced", note=True)
        elif not comparable[entry.step]:
            result.skipped.add(name)
        elif only is None or name in only:
            apart = any(not close(value, entry.value) for value in others)
            sharded = _is_sharded(ours[entry.step])
            local = apart or (sharded and not others and not entry.collectives)
            by_name[name] = _finding(candidate, entry, theirs, "metric-not-reduced" if local else "metric-differs")
            by_name[name].message += _repeats(ours[entry.step], references[entry.step]) * (not local)
            result.differing.add(name)
            result.may_be_one_shard |= sharded and not local and not others
            result.may_be_timings |= not _OF_QUALITY.search(name.lower())
    result.matched -= {*by_name, *result.skipped}
    result.findings = list(by_name.values())
    return result


def one_finding_per_cause(findings: list[Finding]) -> list[Finding]:
    grouped: dict[str, list[Finding]] = defaultdict(list)
    for finding in sorted(findings, key=lambda finding: finding.severity != "fault"):
        grouped[finding.cause].append(finding)
    for first, *rest in grouped.values():
        if names := [finding.metric or "" for finding in rest if finding.severity == first.severity]:
            first.message += f"\nLikewise: {', '.join(names[:10])}."
    return [group[0] for group in grouped.values()]


def as_one_shard(finding: Finding) -> None:
    finding.cause, finding.hint = "metric-not-reduced", _REDUCE
    finding.message = finding.message.partition("\n")[0] + "\nIt is the figure of rank 0's shard alone."


_REDUCE = "Sum its numerator and denominator over the ranks, or gather the predictions. In Lightning: sync_dist=True."


def _finding(side: Side, entry: Logged, theirs: float, cause: str, *, note: bool = False) -> Finding:
    message = f"{entry.name} is logged as {entry.value:.6g}, and by the reference as {theirs:.6g}."
    if cause == "metric-not-reduced":
        message += "\nIt covers one rank's samples."
        hint = "That is usual for a running training figure; reduce it if you compare runs by it." if note else _REDUCE
    else:
        hint = "Weight each rank's figure by its samples, and leave the sampler's padding out. instep.Evaluator does."
    return Finding(
        cause=cause,
        stage="metric",
        severity="note" if note else "fault",
        step=max(0, entry.step - 1),
        ranks=side.ranks[:1] if cause == "metric-not-reduced" else side.ranks,
        metric=entry.name,
        observed=rounding.relative(abs(entry.value - theirs), abs(theirs)),
        limit=rounding.OF_A_VALUE / 5,
        message=message,
        hint=hint,
    )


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


def _same_samples(side: Side, ours: list[list[Pass]], theirs: list[list[Pass]], result: LoggedComparison) -> bool:
    if side.facts.random_evaluation:
        return False
    seen, expected = set(_marks(ours)), set(_marks(theirs))
    if seen == expected:
        return True
    shortened = {one.loader for passes in ours for one in passes if one.dropped}
    result.shortened |= {one.loader for passes in ours for one in passes if 0 < one.dropped <= 2000}
    whole = all(one.finished for passes in (*ours, *theirs) for one in passes)
    return not shortened and whole and bool(seen) and seen < expected  # a part of the data is a fault to be named


def _repeats(ours: list[list[Pass]], theirs: list[list[Pass]]) -> str:
    extra = len(_marks(ours)) - len(_marks(theirs))
    if not extra or not _is_sharded(ours):
        return ""
    return f"\nThe ranks evaluate {len(_marks(ours))} samples, and the reference {len(_marks(theirs))}."
