"""From a comparison to the check's result: the verdict, what was covered, and what was controlled."""

import math
from collections.abc import Collection
from typing import get_args

from instep.records.results import CheckResult, Finding, GapMap, Stage, Verdict
from instep.stepcheck import keras_faults, logged, rates
from instep.stepcheck.comparison import Comparison
from instep.stepcheck.rounding import short
from instep.stepcheck.sides import Side

_STAGES: tuple[Stage, ...] = get_args(Stage)
_MATCHED = {"init": "initial weights", "data": "samples", "loss": "loss", "gradient": "gradients"}
_MATCHED |= {"lr": "learning rates", "update": "updates", "buffer": "buffers"}
_LEAST_SENSITIVITY = 0.05


def conclude(
    title: str, comparison: Comparison, data_findings: list[Finding], *, strict: bool, allow: Collection[str]
) -> CheckResult:
    findings = [*comparison.findings, *data_findings, *logged.one_finding_per_cause(comparison.logged.findings)]
    findings = keras_faults.explain(findings, comparison.candidate, comparison.reference)
    if "samples-missing" not in allow:
        rates.blame_short_epochs(findings)
    for finding in findings:
        if finding.cause in allow:
            finding.severity = "note"
        elif strict:
            finding.severity = "fault"
    faults = sorted((finding for finding in findings if finding.severity == "fault"), key=_order)
    notes = sorted((finding for finding in findings if finding.severity == "note"), key=_order)
    undecided = [] if faults else comparison.undecided or _nothing_compared(comparison)
    verdict = Verdict.FAIL if faults else Verdict.INCONCLUSIVE if undecided else Verdict.PASS
    details = _matched_until(faults[0], comparison) if faults else _coverage(comparison) if not undecided else []
    return CheckResult(
        check="steps",
        verdict=verdict,
        summary=title,
        findings=[*faults, *undecided, *notes],
        details=[*details, *_controls(comparison)],
        gaps=_gap_map(comparison),
    )


def _order(finding: Finding) -> tuple[int, int]:
    return finding.step or 0, _STAGES.index(finding.stage)


def _nothing_compared(comparison: Comparison) -> list[Finding]:
    candidate = comparison.candidate
    sensitivity = sorted(comparison.sensitivity.values())
    if comparison.compared and sensitivity and sensitivity[len(sensitivity) // 2] < _LEAST_SENSITIVITY:
        return []
    if not candidate.records or not comparison.reference.records:
        side = "script" if not candidate.records else "reference"
        message = f"The {side} made no optimizer step, so nothing was compared."
        hint = "It may have resumed from a finished checkpoint, or may change its weights without an optimizer."
    elif comparison.findings and not comparison.compared and not comparison.ratios:
        message = "After the allowed difference, the gradients can't be compared."
        hint = "Remove that difference to check the rest."
    elif not comparison.compared:
        message = "Every gradient is zero, so nothing was compared."
        hint = "Check the loss: a cross-entropy over a single class, for one, is always zero."
    else:
        message = "Rounding alone moves this model's gradients by over 5%, which would hide a fault."
        hint = "Check a shallower model, or one in float64."
    return [Finding(cause="nothing-learned", stage="control", severity="note", message=message, hint=hint)]


def _matched_until(fault: Finding, comparison: Comparison) -> list[str]:
    stages = list(_MATCHED)
    place = stages.index(fault.stage) if fault.stage in stages else len(stages)
    if fault.stage == "buffer" and comparison.has("not-finite", "loss-differs", "gradient-differs"):
        place = stages.index("loss")  # a buffer's fault can show in the step's earlier stages too
    if comparison.has("data-differs") or not comparison.ratios:
        return []
    matched = [_MATCHED[stage] for stage in stages[:place] if stage != "loss" or comparison.losses_agree]
    if fault.step:
        matched = [f"all of step{'s 0 to' * (fault.step > 1)} {fault.step - 1}", *matched[1:]]
    return [f"Matched until then: {', '.join(matched)}."] if matched else []


def _coverage(comparison: Comparison) -> list[str]:
    candidate, reference = comparison.candidate, comparison.reference
    records = candidate.records[: len(reference.records)]
    passes = candidate.traces[0].passes
    totals = [sum(step.samples for step in steps) for steps in records]
    epochs = records[-1][0].epoch + 1
    evaluated = candidate.facts.evaluates or any(not one.training and one.finished for one in passes)
    reached = {"an evaluation": bool(evaluated)}
    if any(one.training for one in passes):
        ended = epochs > 1 or any(one.training and one.finished for one in passes)
        reached = {"a second epoch": epochs > 1, "the end of an epoch": ended, **reached}
    covered = [_count(records[-1][0].step + 1, "step"), _count(len(comparison.ratios), "tensor")]
    covered += [_count(epochs, "epoch")] * any(one.training for one in passes)
    covered += ["a short last batch"] * (min(totals) < max(totals)) + ["evaluation"] * reached["an evaluation"]
    if names := sorted(comparison.logged.matched):
        covered.append(f"logged {', '.join(names[:6])}{' and more' * (len(names) > 6)}")
    lines = [f"Covered: {', '.join(covered)}.", _sensitivity(comparison)]
    end = candidate.traces[0].end
    if end and end.reason == "budget" and (missed := [what for what, seen in reached.items() if not seen]):
        lines.append(f"Not reached within the budget of steps: {', '.join(missed)}.")
    if reached["an evaluation"] and not comparison.logged.matched and not comparison.logged.findings:
        lines.append("No evaluation figure was compared: only values that reach a logger are.")
    if skipped := sorted(comparison.logged.skipped):
        lines.append(f"Not compared, as the sides evaluated other samples or noise: {', '.join(skipped)}.")
    if comparison.updates_until is not None:
        lines.append(
            f"Updates were compared before step {comparison.updates_until} only: the optimizers' states part there."
        )
    if len(candidate.records) != len(reference.records):
        counts = [side.records[-1][0].step + 1 for side in (candidate, reference)]
        lines.append(f"The script ended after {counts[0]} steps, and the reference after {counts[1]}.")
    if candidate.facts.clips and not any(step.before_clipping for steps in records for step in steps):
        lines.append("Clipping never engaged, so it was not checked.")
    return lines


def _sensitivity(comparison: Comparison) -> str:
    values = sorted(comparison.sensitivity.values())
    line = f"An error of {short(values[len(values) // 2])} in a typical tensor's gradient would have shown"
    line += f", and of {short(values[-1])} in any" if values[-1] > 2 * values[len(values) // 2] else ""
    if unseen := len(comparison.ratios) - len(values):
        line += f" ({unseen} had no gradient to speak of)"
    return f"{line}. The largest gap was {short(comparison.largest_gap) if comparison.largest_gap else 0}."


def _controls(comparison: Comparison) -> list[str]:
    candidate, reference = comparison.candidate, comparison.reference
    controls = [control.value for control in dict.fromkeys([*candidate.facts.controls, *reference.facts.controls])]
    if batch := _batch(candidate, reference):
        controls.append(batch)
    if short_epoch := next((one for one in candidate.traces[0].passes if one.training and one.dropped), None):
        controls.append(
            f"epochs shortened from {(short_epoch.length or 0) + short_epoch.dropped} to {short_epoch.length} batches"
        )
    controls += ["augmentation seeded per sample"] * candidate.facts.augmentation
    controls += ["the candidate's samples copied to the reference"] * candidate.facts.exported
    controls += ["BatchNorm by shard in the reference"] * (
        comparison.has("batchnorm-per-rank") and candidate.facts.batchnorm and reference.world == 1
    )
    controls += ["kinks smoothed"] * any(step.parts for steps in candidate.records[:1] for step in steps)
    lines = [f"Controls: {'; '.join(controls)}."] if controls else []
    if blocked := candidate.facts.blocked:
        lines.append(f"Kept from leaving this machine: {', '.join(blocked)}.")
    return lines


def _batch(candidate: Side, reference: Side) -> str:
    if not candidate.records or not reference.records:
        return ""
    counts, total = [step.samples for step in candidate.records[0]], sum(step.samples for step in reference.records[0])
    if not total or total != sum(counts) or len(counts) == 1:
        return ""
    parts = f"{len(counts)} x {counts[0]}" if len(set(counts)) == 1 else " + ".join(map(str, counts))
    return f"reference batch {total} = {parts}"


def _gap_map(comparison: Comparison) -> GapMap | None:
    if not comparison.ratios:
        return None
    steps = 1 + max(step for by_step in comparison.ratios.values() for step in by_step)
    rows = [[by_step.get(step, math.nan) for step in range(steps)] for by_step in comparison.ratios.values()]
    return GapMap(list(comparison.ratios), rows)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
