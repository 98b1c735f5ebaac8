"""One case's chain of tasks. It is a task itself, so that Prefect's graph shows them as one group."""

from instep.cases.attempts import Attempts
from instep.cases.outcomes import Outcome
from instep.cases.run import Run
from instep.suite.cases import Case
from instep.tasks.assertions import (
    assert_accuracy,
    assert_gate,
    assert_parity,
    assert_reload,
    assert_resume,
    assert_speed,
    assert_steps,
)
from instep.tasks.collect import collect
from instep.tasks.declare import task
from instep.tasks.progress import say
from instep.tasks.provision import preflight, provision
from instep.tasks.train import repeat, train_candidate, train_reference


@task("{case.name}")
def validate_case(run: Run, case: Case) -> Outcome:
    """Gives each of the case's checks a verdict. Only cancelling raises."""
    attempts = Attempts(run, case, say)
    for attempt in attempts:  # another follows only a fault of the machine
        with attempt, provision(run, case) as job:
            attempts.runs_on(job)
            if job.needs_preflight:
                preflight(job)

            # These choose their own trainings.
            for check, assertion in {"steps": assert_steps, "resume": assert_resume, "reload": assert_reload}.items():
                if check in attempts.open_checks:
                    attempts.add(assertion(job))
            if not attempts.open_checks:
                continue

            candidate = train_candidate(job)
            reference = train_reference(job, candidate) if job.needs_reference(candidate) else None
            repeats = repeat(job, candidate, reference) if job.needs_repeats else None
            histories = collect(job, candidate, reference, repeats)

            assertions = {"parity": assert_parity, "accuracy": assert_accuracy, "speed": assert_speed}
            for check in attempts.open_checks:
                attempts.add(
                    assertions[check](job, histories) if check in assertions else assert_gate(job, histories, check)
                )
    return attempts.outcome()
