"""The task that gathers what the trainings logged."""

from instep.cases.job import CaseJob
from instep.gates.full_runs import FullRuns
from instep.gates.histories import Histories
from instep.records.setups import Training
from instep.tasks.declare import task


@task("{job.case.name}: collect histories")
def collect(
    job: CaseJob, candidate: Training, reference: Training | None = None, repeats: FullRuns | None = None
) -> Histories:
    """Gathers the trainings' histories into one tidy pandas frame, `frame`, and stores it with the run."""
    return job.collect(candidate, reference, repeats)
