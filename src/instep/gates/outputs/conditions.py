"""Does a condition hold on every rank, and not just on the one that keeps the history?"""

import math
from collections.abc import Mapping, Sequence

from instep.gates.gate import Gate
from instep.gates.outputs.options import Condition, Conditions
from instep.gates.scorecard import Scorecard
from instep.histories.frame import suggest
from instep.records.numbers import counted, short
from instep.records.results import CheckResult
from instep.records.trace import RankTrace


def check_all_ranks(conditions: Mapping[str, Condition], traces: Sequence[RankTrace], ranks: int) -> CheckResult:
    card = Scorecard("all_ranks")
    logged = {trace.header.rank: trace.logged for trace in traces}
    world = traces[0].header.world if traces else ranks
    for metric, condition in conditions.items():
        values = {rank: [one.value for one in logged.get(rank, []) if one.name == metric] for rank in range(world)}
        limit = _describe(condition)
        low = -math.inf if condition.min is None else condition.min
        high = math.inf if condition.max is None else condition.max
        outside = {
            rank: bad[0]
            for rank, own in values.items()
            if (bad := [value for value in own if not (math.isfinite(value) and low <= value <= high)])
        }
        if silent := [rank for rank, own in values.items() if not own]:
            known = list(dict.fromkeys(one.name for entries in logged.values() for one in entries))
            hint = "Log it on every rank, as instep.report does." if metric in known else suggest(metric, known)
            message = f"Rank {silent[0]} never logged {metric}."
            card.failed(metric, "not logged", limit, "missing-metric", message, metric=metric, ranks=silent, hint=hint)
        elif outside:
            rank, value = next(iter(outside.items()))
            message = f"{metric} is {short(value)} on rank {rank}, and must be {limit}."
            card.failed(metric, short(value), limit, "condition", message, metric=metric, ranks=list(outside))
        elif condition.same and (apart := [rank for rank, own in values.items() if not _same(own, values[0])]):
            message = f"{metric} is {_show(values[apart[0]])} on rank {apart[0]}, and {_show(values[0])} on rank 0."
            card.failed(metric, "differs", limit, "condition", message, metric=metric, ranks=apart)
        else:
            card.passed(metric, f"holds on {counted(world, 'rank')}", limit)
    return card.result()


def _same(ours: list[float], theirs: list[float]) -> bool:
    return len(ours) == len(theirs) and all(math.isclose(a, b, rel_tol=1e-6) for a, b in zip(ours, theirs, strict=True))


def _show(values: list[float]) -> str:
    return ", ".join(map(short, values[:6])) + f" and {len(values) - 6} more" * (len(values) > 6)


def _describe(condition: Condition) -> str:
    parts = [f"at least {short(condition.min)}"] if condition.min is not None else []
    parts += [f"at most {short(condition.max)}"] if condition.max is not None else []
    return " and ".join([*parts, *["the same on all ranks"] * condition.same]) or "finite"


ALL_RANKS = Gate(
    name="all_ranks",
    options=Conditions,
    judge=lambda histories, asked: check_all_ranks(asked, histories.candidate.traces, histories.candidate.setup.ranks),
    reads_histories=False,
)
