"""Compares the learning rates: between the ranks, and with the reference's."""

import math

from instep.records.results import Finding
from instep.records.trace import PLATEAU, Step
from instep.stepcheck.sides import Side


def finding(candidate: Side, reference: Side) -> Finding | None:
    factors: dict[tuple[str, int], float] = {}
    scaled: Finding | None = None
    turns: dict[int, int] = {}
    for record, steps in enumerate(candidate.records):
        step = steps[0]
        turn = turns[step.step] = turns.get(step.step, -1) + 1
        apart = [rank for rank, other in zip(candidate.ranks, steps, strict=True) if not _close(other.lr, step.lr)]
        if apart:
            other = steps[candidate.ranks.index(apart[0])]
            message = f"The learning rate is {_show(other.lr)} on rank {apart[0]}, and {_show(step.lr)} on rank 0."
            hint = "Step the scheduler on every rank, and reduce a value across the ranks before it decides on it."
            return Finding(
                cause="schedule-differs", stage="lr", step=step.step, ranks=apart, message=message, hint=hint
            )
        if record >= len(reference.records):
            continue
        theirs = reference.records[record][0]
        for group, (ours, expected) in enumerate(_paired(step, theirs)):
            key = (str(turn), group)
            if key not in factors and (known := _base_factor(step, theirs, group) or (expected and ours / expected)):
                factors[key] = known
            factor = factors.get(key, 1.0)
            if not math.isclose(ours, factor * expected, rel_tol=1e-5, abs_tol=1e-15):
                return _schedule_differs(candidate, step, ours, expected, factor)
            if scaled is None and not math.isclose(factor, 1, rel_tol=1e-5):
                scaled = _scaled(candidate, step, factor)
    return _decides_locally(candidate) or scaled


def blame_short_epochs(findings: list[Finding]) -> None:
    """A schedule that is sized by the epoch runs faster where samples are missing, which is no second fault."""
    if any(one.cause == "samples-missing" and one.severity == "fault" for one in findings):
        for one in findings:
            if one.cause == "schedule-differs" and one.limit is not None:  # against the reference, not between ranks
                one.severity = "note"
                one.hint = "The missing samples explain that if the schedule is sized by the epoch. Mend those first."


def _decides_locally(side: Side) -> Finding | None:
    """Pinned weights don't learn, so such a scheduler may not act within the budget. What it is told shows enough."""
    told = [[entry for entry in trace.logged if entry.source == PLATEAU] for trace in side.traces]
    for first, *others in zip(*told, strict=False):
        if apart := [rank for rank, entry in enumerate(others, 1) if not _close([entry.value], [first.value])]:
            message = (
                f"{first.name} decides on {first.value:.6g} on rank 0 and on {others[apart[0] - 1].value:.6g} on "
                f"rank {apart[0]}, so their learning rates will part."
            )
            hint = "Reduce the value across the ranks before the scheduler gets it."
            return Finding(
                cause="schedule-differs", stage="lr", step=first.step, ranks=apart, message=message, hint=hint
            )
    return None


def _paired(step: Step, theirs: Step) -> list[tuple[float, float]]:
    if len(step.lr) == len(theirs.lr):
        return list(zip(step.lr, theirs.lr, strict=True))
    return [(max(step.lr), max(theirs.lr))] if step.lr and theirs.lr else []


def _base_factor(step: Step, theirs: Step, group: int) -> float | None:
    """A warm-up that runs twice as fast also looks like twice the rate; the scheduler's base rates tell which."""
    ours, expected = (one.settings.get("initial_lr", []) for one in (step, theirs))
    return ours[group] / expected[group] if len(ours) == len(expected) > group and expected[group] else None


def _schedule_differs(candidate: Side, step: Step, ours: float, expected: float, factor: float) -> Finding:
    message = f"The learning rate is {ours:.6g}, and the reference's {expected:.6g}"
    message += "." if math.isclose(factor, 1) else f"; until now it was {factor:.4g} times as large."
    hint = "The scheduler must advance once per optimizer step, over the same total, whatever the number of ranks."
    finding = Finding(cause="schedule-differs", stage="lr", step=step.step, message=message, hint=hint)
    finding.ranks, finding.observed, finding.limit = candidate.ranks, ours, factor * expected
    return finding


def _scaled(candidate: Side, step: Step, factor: float) -> Finding:
    return Finding(
        cause="lr-scaled",
        stage="lr",
        severity="note",
        step=step.step,
        ranks=candidate.ranks,
        observed=factor,
        message=f"The learning rate is {factor:.4g} times the reference's throughout, as under a scaling rule.",
        hint="Updates were compared after dividing by that factor.",
    )


def _close(ours: list[float], theirs: list[float]) -> bool:
    return len(ours) == len(theirs) and all(math.isclose(a, b, rel_tol=1e-9) for a, b in zip(ours, theirs, strict=True))


def _show(rates: list[float]) -> str:
    return ", ".join(f"{rate:.6g}" for rate in dict.fromkeys(rates))
