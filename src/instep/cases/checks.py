"""Each check of a case as a plain function. Only a fault of the machine raises: any other error is its verdict."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from instep.cases.durations import training_seconds
from instep.cases.job import CaseJob
from instep.cases.outcomes import error_result
from instep.cases.steps import check_steps_with_baseline
from instep.errors import InputError, MachineError
from instep.gates import judge
from instep.gates.histories import Histories
from instep.gates.restarts import check_reload, check_resume
from instep.records.results import CheckResult
from instep.suite.models import ReloadOptions, ResumeOptions, StepOptions


def steps(job: CaseJob) -> CheckResult:
    case, options = job.case, job.case.checks.steps or StepOptions()
    candidate, *others = (replace(side, args=(*side.args, *options.args)) for side in case.sides)
    limits: dict[str, Any] = {"steps": options.steps, "strict": options.strict, "allow": case.allow}
    reference = others[0] if others else None
    return _judged(
        job, "steps", lambda: check_steps_with_baseline(job.runner, candidate, reference, case.full, **limits)
    )


def resume(job: CaseJob) -> CheckResult:
    options = job.case.checks.resume or ResumeOptions()
    return _judged(
        job,
        "resume",
        lambda: check_resume(
            job.runner, job.case.candidate, args=options.args, after=options.after, ranks=options.ranks
        ),
    )


def reload(job: CaseJob) -> CheckResult:
    options = job.case.checks.reload or ReloadOptions()
    return _judged(job, "reload", lambda: check_reload(job.runner, job.case.candidate, ranks=options.ranks))


def of_histories(job: CaseJob, histories: Histories, name: str) -> CheckResult:
    if name not in job.case.checks.names:
        raise InputError(f"The case {job.case.name} sets no limits for {name}. Add it to the case's `checks`.")
    trained = training_seconds(job.case, histories.runs, name)
    return _judged(job, name, lambda: judge.judge(histories, name, getattr(job.case.checks, name)), trained)


def _judged(job: CaseJob, name: str, check: Callable[[], CheckResult], seconds_before: float = 0.0) -> CheckResult:
    """Checks quote what a script printed or wrote, so their results and errors are concealed as they come out."""
    start = time.monotonic()
    try:
        with job.concealer.errors():
            result = check()
    except (MachineError, OSError):
        raise
    except Exception as error:  # the other checks can still be judged
        result = error_result(name, error)
    seconds = seconds_before + time.monotonic() - start
    return replace(job.concealer.record(result), case=job.case.name, seconds=seconds)
