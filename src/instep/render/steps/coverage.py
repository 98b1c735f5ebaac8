"""The lines under the findings: what matched, what was covered, and what was controlled."""

import shlex

from instep.records.results import Verdict
from instep.render.steps import unchecked
from instep.render.steps.phrases import counted, one_digit, some
from instep.stepcheck.binding import GrowsWithTheBatch
from instep.stepcheck.comparison import Comparison
from instep.stepcheck.diagnosis import Diagnosis
from instep.stepcheck.measure.replay import Replay
from instep.stepcheck.measure.table import Table
from instep.stepcheck.sides import Side

_MATCHED = {"init": "initial weights", "data": "samples", "loss": "loss", "gradient": "gradients"}
_MATCHED |= {"lr": "learning rates", "update": "updates", "buffer": "buffers"}


def details(diagnosis: Diagnosis) -> list[str]:
    lines = _matched_until(diagnosis) if diagnosis.faults else []
    if diagnosis.verdict == Verdict.PASS:
        lines = [*_coverage(diagnosis.comparison), f"Not checked: {'; '.join(unchecked.topics(diagnosis))}."]
    elif diagnosis.comparison.is_alone:
        lines = [f"One process broke. {diagnosis.comparison.not_joined}"]
    return [*lines, *_arguments(diagnosis), *_controls(diagnosis)]


def _matched_until(diagnosis: Diagnosis) -> list[str]:
    if diagnosis.matched is None:
        return []
    matched = [_MATCHED[stage] for stage in diagnosis.matched]
    if step := diagnosis.faults[0].step:
        matched = [f"all of step{'s 0 to' * (step > 1)} {step - 1}", *matched[1:]]
    return [f"Matched until then: {', '.join(matched)}."] if matched else []


def _coverage(comparison: Comparison) -> list[str]:
    table, ends = comparison.table, comparison.ends
    candidate, tables = table.candidate, [table, *filter(None, [ends])]
    steps, tensors = min(candidate.steps, table.reference.steps), len(table.ratios)
    if comparison.set_aside and table.replay:
        steps, tensors = candidate.steps, table.replay.agreeing[0].tensors
    covered = [counted(steps, "step"), counted(tensors, "tensor")]
    if comparison.is_alone:
        covered[1] = f"the {len(candidate.copied)} of {covered[1]} that several ranks hold"
    if candidate.epochs:
        covered.append(counted(max(one.candidate.records[-1][0].epoch + 1 for one in tables), "epoch"))
    sizes = [{one.candidate.samples(record) for record in range(len(one.candidate.records))} for one in tables]
    covered += ["a short last batch"] * any(len(found) > 1 for found in sizes)
    covered += ["evaluation"] * any(unchecked.has_evaluated(one.candidate) for one in tables)
    covered += ["the whole schedule"] * (table.rates.foretold and not comparison.not_joined)
    if not comparison.not_joined and (names := set().union(*(one.figures.matched for one in tables))):
        covered.append(f"logged {some(names)}")
    is_excused = comparison.set_aside or comparison.is_alone
    is_excused = is_excused or any(isinstance(one, GrowsWithTheBatch) for one in comparison.evidence)
    lines = [f"Covered: {', '.join(covered)}."]
    lines += [_sensitivity(table)] if table.sensitivities and not is_excused else []
    return lines + ([_replayed(table.replay)] if table.replay and table.replay.agreeing else [])


def _replayed(replay: Replay) -> str:
    steps = counted(len(replay.agreeing), "step")
    return f"In {steps} with the script's own precision and randomness, one process got the same gradient as a rank."


def _arguments(diagnosis: Diagnosis) -> list[str]:
    reference = diagnosis.reference
    if reference is None or reference.args == diagnosis.candidate.args:
        return []
    return [f"The reference's arguments: {shlex.join(reference.concealer.words(reference.args)) or 'none'}"]


def _sensitivity(table: Table) -> str:
    typical, worst, largest = table.typical_sensitivity, table.sensitivities[-1], table.largest_gap
    line = f"An error of {one_digit(typical)} in a typical tensor's gradient would have shown"
    line += f", and of {one_digit(worst)} in any" if worst > 2 * typical else ""
    if unseen := len(table.ratios) - len(table.sensitivities):
        line += f" ({unseen} had no gradient to speak of)"
    return f"{line}. The largest gap was {one_digit(largest) if largest else 0}."


def _controls(diagnosis: Diagnosis) -> list[str]:
    comparison, has_reference = diagnosis.comparison, diagnosis.reference is not None
    candidate, reference = comparison.table.candidate, comparison.table.reference
    facts = candidate.facts
    controls: list[str] = [control.value for control in dict.fromkeys([*facts.controls, *reference.facts.controls])]
    if has_reference and not comparison.not_joined and (batch := _batch(candidate.readers, reference.readers)):
        controls.append(batch + (f", by {reference.facts.given_option}" if reference.facts.given_option else ""))
    passes = (comparison.ends or comparison.table).candidate.traces[0].passes if candidate.traces else []
    if short := next((one for one in passes if one.training and one.dropped), None):
        where = " in a further run" * bool(comparison.ends)
        controls.append(f"epochs shortened from {(short.length or 0) + short.dropped} to {short.length} batches{where}")
    controls += ["each rank's parts placed in the whole model"] * facts.placed
    controls += ["augmentation seeded per sample"] * facts.augmentation
    controls += ["the candidate's samples copied to the reference"] * (has_reference and facts.exported)
    by_shard = facts.batchnorm and bool(candidate.records) and candidate.world > 1 == reference.world
    controls += ["BatchNorm by shard in the reference"] * (has_reference and by_shard)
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
