"""The step check of a case that has a baseline: against its reference, and against the trace of an accepted run."""

import shutil
from collections.abc import Collection
from dataclasses import replace

from instep.gates.baseline import BaselineSource
from instep.gates.full_options import FullOptions
from instep.gates.scorecard import ACCEPT
from instep.launch.training import Runner, broken
from instep.records.folders import write_whole
from instep.records.results import CheckResult, Finding, Verdict, worst
from instep.records.setups import Setup, Training
from instep.render.steps.result import as_result
from instep.runs.measured import Measured, hardware_of
from instep.runs.stored_traces import packed
from instep.stepcheck.driver import check_steps
from instep.stepcheck.stored import add_operations, check_steps_against, record_steps


def check_steps_with_baseline(
    runner: Runner,
    candidate: Setup,
    reference: Setup | None,
    options: FullOptions,
    *,
    steps: int | None = None,
    strict: bool = False,
    allow: Collection[str] = (),
) -> CheckResult:
    """Unless the accepted trace still holds, it leaves a new one in the case's folder for `baseline accept`."""
    gate = BaselineSource.of(options)
    paired = None
    if reference:
        found = check_steps(runner, candidate, reference, steps=steps, strict=strict, allow=allow)
        paired = as_result(found, runner.ran_on)
    if paired and (gate is None or paired.verdict == Verdict.ERROR):
        return paired
    assert gate is not None, "a case without a reference has a baseline"
    if accepted := gate.traces():
        stored = as_result(check_steps_against(runner, candidate, accepted, strict=strict, allow=allow))
        stored.details += gate.notes
        if stored.verdict in (Verdict.FAIL, Verdict.INCONCLUSIVE):
            _record(runner, candidate, options, steps)
            stored.details.append(ACCEPT)
        return _together(paired, stored) if paired else stored
    if paired and gate.foreign is not None:
        return paired
    recorded = _record(runner, candidate, options, steps)
    message = gate.absent or f"{gate.path.name} holds no trace of this case's steps.\n{ACCEPT}"
    note = Finding(cause="no-baseline", stage="control", severity="note", message=message)
    if paired:
        return replace(paired, findings=[*paired.findings, note])
    if not recorded.ok:
        return broken("steps", "candidate", recorded)
    summary = f"{candidate.title}: there is no accepted trace to compare with"
    return CheckResult(check="steps", verdict=Verdict.INCONCLUSIVE, summary=summary, findings=[note])


def _record(runner: Runner, candidate: Setup, options: FullOptions, steps: int | None) -> Training:
    training = record_steps(runner, candidate, steps)
    shutil.rmtree(training.files.written, ignore_errors=True)  # checkpoints of pinned weights are junk
    shutil.rmtree(training.files.objects, ignore_errors=True)
    if training.ok and training.traces and all(trace.steps for trace in training.traces):
        add_operations(runner, training)
        write_whole(runner.folder.step_trace, packed(training.traces))
        if not runner.folder.measured.exists():  # the full runs, if there are any, have more to say
            versions, baseline = training.traces[0].header.versions, str(options.baseline_path)
            hardware = hardware_of(training.devices)
            measured = Measured(case=options.case, baseline=baseline, hardware=hardware, versions=versions)
            measured.write(runner.folder.measured)
    return training


def _together(paired: CheckResult, stored: CheckResult) -> CheckResult:
    """The graver of the two leads. A cause that both found is told once."""
    verdict = worst([paired.verdict, stored.verdict])
    first, second = (paired, stored) if paired.verdict == verdict else (stored, paired)
    told = {finding.cause for finding in first.findings}
    return replace(
        first,
        findings=[*first.findings, *(finding for finding in second.findings if finding.cause not in told)],
        details=list(dict.fromkeys([*first.details, f"{second.verdict.upper()}: {second.summary}", *stored.details])),
    )
