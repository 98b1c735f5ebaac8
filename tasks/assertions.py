"""A task for each check, with the options that its case gives. One that doesn't pass fails its task run."""

from instep.cases import checks
from instep.cases.job import CaseJob
from instep.gates.histories import Histories
from instep.records.results import CheckResult
from instep.tasks.declare import task


@task("{job.case.name}: check steps")
def assert_steps(job: CaseJob) -> CheckResult:
    """Compares short pinned trainings step by step, and names the first fault."""
    return checks.steps(job)


@task("{job.case.name}: check parity")
def assert_parity(job: CaseJob, histories: Histories) -> CheckResult:
    """Do the candidate's curves agree with the reference's, or the baseline's?"""
    return checks.of_histories(job, histories, "parity")


@task("{job.case.name}: check accuracy")
def assert_accuracy(job: CaseJob, histories: Histories) -> CheckResult:
    """Is each result above its floor, and as good as the reference's and the baseline's?"""
    return checks.of_histories(job, histories, "accuracy")


@task("{job.case.name}: check speed")
def assert_speed(job: CaseJob, histories: Histories) -> CheckResult:
    """Is the candidate as fast as its floors, its reference and its baseline allow?"""
    return checks.of_histories(job, histories, "speed")


@task("{job.case.name}: check resume")
def assert_resume(job: CaseJob) -> CheckResult:
    """Does a restarted training continue as the unbroken one does?"""
    return checks.resume(job)


@task("{job.case.name}: check reload")
def assert_reload(job: CaseJob) -> CheckResult:
    """Does each checkpoint, loaded in a fresh process, predict as the model did?"""
    return checks.reload(job)


@task("{job.case.name}: check {name}")
def assert_gate(job: CaseJob, histories: Histories, name: str) -> CheckResult:
    """Any other registered gate, such as `files`."""
    return checks.of_histories(job, histories, name)
