"""What a watch has seen, as findings and a verdict."""

from collections.abc import Collection, Sequence

from instep.records.numbers import counted, short
from instep.records.results import CheckResult, Finding, Stage, Verdict, worst
from instep.watching.rules import LIMIT, Fault, Kind, Series
from instep.watching.watcher import Watcher

_CAUSES: dict[Kind, tuple[str, Stage, str]] = {
    "not-finite": ("not-finite", "update", "Go back to an earlier checkpoint, and look for a count that is zero."),
    "skipping": ("not-finite", "gradient", "The job no longer learns. Look for NaN in the forward pass."),
    "start-apart": ("ranks-start-apart", "init", "Use one seed, or broadcast the weights after their last change."),
    "gradients": (
        "gradients-not-synced",
        "gradient",
        "Look for a call that bypasses the wrapper, a step that ends within no_sync(), or a reduction that is skipped.",
    ),
    "weights": (
        "update-differs",
        "update",
        "Look for a change of weights or of the optimizer's state on some ranks, or for one unreduced step.",
    ),
    "rates": ("schedule-differs", "lr", "Step the scheduler on every rank, and reduce what it decides on."),
    "same-batches": ("not-sharded", "data", "Use a DistributedSampler, or split the stream by rank."),
    "same-share": ("not-sharded", "data", "Give the sampler the global rank, not the local one."),
    "other-seeds": ("shards-overlap", "data", "Give every rank's sampler the same seed, and the same set_epoch."),
}
CAUSES = sorted({cause for cause, _, _ in _CAUSES.values()})


def as_finding(fault: Fault, allowed: Collection[str] = ()) -> Finding:
    cause, stage, hint = _CAUSES[fault.kind]
    is_a_gap = fault.kind in ("start-apart", "gradients", "weights")
    lines = [_headline(fault)]
    if fault.tensors:
        lines.append(
            f"Furthest: {fault.tensors[0]}, gap {fault.values[0]:.0e}." if is_a_gap else f"First: {fault.tensors[0]}."
        )
    if fault.since is not None and fault.step - fault.since > 1 and fault.kind != "same-batches":
        lines.append(f"The look at step {fault.since:,} did not show it.")
    return Finding(
        cause=cause,
        stage=stage,
        severity="note" if cause in allowed else "fault",
        message="\n".join(lines),
        hint=hint,
        step=fault.step,
        ranks=list(fault.ranks),
        tensor=next(iter(fault.tensors), None),
        observed=fault.values[0] if is_a_gap else None,
        limit=LIMIT if is_a_gap else None,
    )


def _headline(fault: Fault) -> str:
    ranks, tensors, values = rank_list(fault.ranks), counted(len(fault.tensors), "tensor"), map(short, fault.values)
    match fault.kind:
        case "not-finite":
            return f"The weights hold NaN or infinity, in {tensors} on {ranks}."
        case "skipping":
            return f"The gradients are never finite on {ranks}, so the loss scaler skips every step."
        case "start-apart":
            return f"The copies of {tensors} begin with other values on {ranks}."
        case "gradients":
            return f"The copies of {tensors} have drifted apart on {ranks}, and get different gradients."
        case "weights":
            return f"The copies of {tensors} have drifted apart on {ranks}."
        case "rates":
            return f"The learning rate differs on {ranks}: it ranges from {' to '.join(values)}."
        case "same-batches":
            return f"The same batches give the same losses on {ranks}."
        case "same-share":
            return f"The samplers of {ranks} all take share {next(values)} of the samples."
        case "other-seeds":
            return f"The sampler shuffles otherwise on {ranks}: seed plus epoch ranges from {' to '.join(values)}."


def rank_list(ranks: Sequence[int], most: int = 8) -> str:
    more = f" and {len(ranks) - most} more" * (len(ranks) > most)
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:most]))}{more}"


def as_result(watcher: Watcher, title: str, allowed: Collection[str] = (), status: int = 0) -> CheckResult:
    """`status` is the job's own."""
    all_series = [series for series in watcher.series.values() if series.steps]
    findings = [as_finding(fault, allowed) for fault in watcher.faults]
    doubts = _doubts(watcher, all_series)
    verdicts = [Verdict.FAIL if finding.severity == "fault" else Verdict.PASS for finding in findings]
    verdicts += [Verdict.ERROR if status else Verdict.INCONCLUSIVE if doubts else Verdict.PASS]
    details = [f"The job ended with {f'status {status}' if status > 0 else f'signal {-status}'}."] * bool(status)
    unchecked = _unchecked(all_series) if all_series else []
    if all_series:
        looks, last = max(len(each.steps) for each in all_series), max(max(each.steps) for each in all_series)
        copied = len(set().union(*(each.copied for each in all_series)))
        details.append(
            f"Covered: {counted(looks, 'look')}, up to step {last:,}; copies of {counted(copied, 'tensor')}."
        )
        details.append(f"Not checked: {'; '.join(unchecked)}.")
    ranks = set().union(*(each.ranks for each in all_series))
    return CheckResult(
        check="watch",
        verdict=worst(verdicts),
        summary=f"{title}: {counted(len(ranks), 'rank')} watched",
        findings=[*findings, *doubts],
        details=details,
        unchecked=unchecked,
    )


def _doubts(watcher: Watcher, all_series: list[Series]) -> list[Finding]:
    doubts = [
        ("unsupported", f"The watch broke off, and left the job alone: {reason}", "")
        for reason in watcher.orders.reasons_to_give_up()
    ]
    if unseen := watcher.unseen_ranks:
        hint = "Start every node's command through instep watch, with one INSTEP_HOME on a shared file system."
        doubts.append(("unsupported", f"The looks of {rank_list(unseen)} never came, or stopped.", hint))
    if not (doubts or all_series):
        hint = "It sees torch's optimizers and DeepSpeed, unless their step is compiled. "
        hint += "The command must keep what PYTHONPATH holds, and start no container."
        doubts.append(("nothing-learned", "The watch saw no step of an optimizer.", hint))
    if not (doubts or any(each.copied or "rates" in each.compared for each in all_series)):
        by_design = next((each.parts_by_design for each in all_series if each.parts_by_design), "")
        message = (
            f"{by_design} lets the ranks' weights differ." if by_design else "No two ranks were seen to share a weight."
        )
        doubts.append(("unsupported", message, "Only NaN was looked for. instep check compares with one process."))
    return [
        Finding(cause=cause, stage="control", severity="note", message=message, hint=hint)
        for cause, message, hint in doubts
    ]


def _unchecked(all_series: list[Series]) -> list[str]:
    alone = set().union(*(each.names for each in all_series)) - set().union(*(each.copied for each in all_series))
    compared = set().union(*(each.compared for each in all_series))
    topics = ["what all ranks get wrong alike"]
    topics += [f"drift of {counted(len(alone), 'tensor')} of which no two ranks have a copy"] * bool(alone)
    topics += {f"drift and rates under {each.parts_by_design}" for each in all_series if each.parts_by_design}
    topics += ["rates"] * ("rates" not in compared)
    if "shuffles" not in compared:
        topics.append("samples that overlap in part" if "batches" in compared else "samples")
    return [*topics, "buffers", "steps after the last look"]
