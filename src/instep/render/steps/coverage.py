"""The lines under the findings: what matched, what was covered, and what was controlled."""

from instep.render.steps.phrases import one_digit
from instep.stepcheck.diagnosis import Diagnosis
from instep.stepcheck.measure.table import Table
from instep.stepcheck.sides import Side

_MATCHED = {"init": "initial weights", "data": "samples", "loss": "loss", "gradient": "gradients"}
_MATCHED |= {"lr": "learning rates", "update": "updates", "buffer": "buffers"}


def details(diagnosis: Diagnosis) -> list[str]:
    table = diagnosis.table
    lines = _matched_until(diagnosis) if diagnosis.faults else [] if diagnosis.undecided else _coverage(table)
    return [*lines, *_controls(table.candidate, table.reference)]


def _matched_until(diagnosis: Diagnosis) -> list[str]:
    if diagnosis.matched is None:
        return []
    matched = [_MATCHED[stage] for stage in diagnosis.matched]
    if step := diagnosis.faults[0].step:
        matched = [f"all of step{'s 0 to' * (step > 1)} {step - 1}", *matched[1:]]
    return [f"Matched until then: {', '.join(matched)}."] if matched else []


def _coverage(table: Table) -> list[str]:
    candidate, reference, figures = table.candidate, table.reference, table.figures
    records = candidate.records[: len(reference.records)]
    passes = candidate.traces[0].passes
    totals = [sum(step.samples for step in steps) for steps in records]
    epochs = records[-1][0].epoch + 1
    evaluated = candidate.facts.evaluates or any(not one.training and one.finished for one in passes)
    reached = {"an evaluation": evaluated}
    if any(one.training for one in passes):
        ended = epochs > 1 or any(one.training and one.finished for one in passes)
        reached = {"a second epoch": epochs > 1, "the end of an epoch": ended, **reached}
    covered = [_count(records[-1][0].step + 1, "step"), _count(len(table.ratios), "tensor")]
    covered += [_count(epochs, "epoch")] * any(one.training for one in passes)
    covered += ["a short last batch"] * (min(totals) < max(totals)) + ["evaluation"] * evaluated
    if names := sorted(figures.matched):
        covered.append(f"logged {', '.join(names[:6])}{' and more' * (len(names) > 6)}")
    lines = [f"Covered: {', '.join(covered)}.", _sensitivity(table)]
    end = candidate.traces[0].end
    if end and end.reason == "budget" and (missed := [what for what, seen in reached.items() if not seen]):
        lines.append(f"Not reached within the budget of steps: {', '.join(missed)}.")
    if evaluated and not figures.matched and not figures.gaps:
        lines.append("No evaluation figure was compared: only values that reach a logger are.")
    if skipped := sorted(figures.skipped):
        lines.append(f"Not compared, as the sides evaluated other samples or noise: {', '.join(skipped)}.")
    if table.updates_until is not None:
        lines.append(
            f"Updates were compared before step {table.updates_until} only: the optimizers' states part there."
        )
    if len(candidate.records) != len(reference.records):
        counts = [side.records[-1][0].step + 1 for side in (candidate, reference)]
        lines.append(f"The script ended after {counts[0]} steps, and the reference after {counts[1]}.")
    if candidate.facts.clips and not any(step.before_clipping for steps in records for step in steps):
        lines.append("Clipping never engaged, so it was not checked.")
    return lines


def _sensitivity(table: Table) -> str:
    typical, worst, largest = table.typical_sensitivity, table.sensitivities[-1], table.largest_gap
    line = f"An error of {one_digit(typical)} in a typical tensor's gradient would have shown"
    line += f", and of {one_digit(worst)} in any" if worst > 2 * typical else ""
    if unseen := len(table.ratios) - len(table.sensitivities):
        line += f" ({unseen} had no gradient to speak of)"
    return f"{line}. The largest gap was {one_digit(largest) if largest else 0}."


def _controls(candidate: Side, reference: Side) -> list[str]:
    facts = candidate.facts
    controls: list[str] = [control.value for control in dict.fromkeys([*facts.controls, *reference.facts.controls])]
    if batch := _batch(candidate, reference):
        controls.append(batch)
    passes = candidate.traces[0].passes if candidate.traces else []
    if short := next((one for one in passes if one.training and one.dropped), None):
        controls.append(f"epochs shortened from {(short.length or 0) + short.dropped} to {short.length} batches")
    controls += ["augmentation seeded per sample"] * facts.augmentation
    controls += ["the candidate's samples copied to the reference"] * facts.exported
    by_shard = facts.batchnorm and bool(candidate.records) and candidate.world > 1 == reference.world
    controls += ["BatchNorm by shard in the reference"] * by_shard
    controls += ["kinks smoothed"] * any(step.parts for steps in candidate.records[:1] for step in steps)
    lines = [f"Controls: {'; '.join(controls)}."] if controls else []
    if facts.blocked:
        lines.append(f"Kept from leaving this machine: {', '.join(facts.blocked)}.")
    return lines


def _batch(candidate: Side, reference: Side) -> str:
    if not candidate.records or not reference.records:
        return ""
    counts, total = [step.samples for step in candidate.records[0]], sum(step.samples for step in reference.records[0])
    if not total or total != sum(counts) or len(counts) == 1:
        return ""
    parts = f"{len(counts)} x {counts[0]}" if len(set(counts)) == 1 else " + ".join(map(str, counts))
    return f"reference batch {total} = {parts}"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
