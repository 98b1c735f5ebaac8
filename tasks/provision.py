"""The tasks that come before any training: a run's folder, a case's devices, and the proof that they work."""

import json
import secrets
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from prefect.blocks.system import Secret
from prefect.runtime import flow_run

from instep.cases.job import CaseJob
from instep.cases.run import Run, ready_suite
from instep.errors import MachineError
from instep.suite.cases import Case
from instep.tasks.declare import task
from instep.tasks.progress import say
from instep.tasks.train import as_task_runs


def start_run(suite: str, cases: Sequence[str] = (), checks: Sequence[str] = ()) -> Run:
    """Reads the suite and makes the run's folder. A retry of the flow run finds the same one."""
    mark = str(flow_run.id)[-8:] if flow_run.id else secrets.token_hex(4)
    return Run(ready_suite(suite, cases, checks), mark=mark, attempt=flow_run.run_count or 1)


@task("{case.name}: provision devices")
def provision(run: Run, case: Case) -> CaseJob:
    """Waits for devices that no other run holds. Use the job in a `with` block, which gives them back."""
    job = CaseJob(run, _with_secrets(case), progress=lambda line: say(f"{case.name}: {line}"))
    job.runner.attend = as_task_runs(job)
    return job


@task("{job.case.name}: preflight collectives")
def preflight(job: CaseJob) -> list[str]:
    """Proves the collectives on the provisioned ranks."""
    return job.preflight()


def _with_secrets(case: Case) -> Case:
    values = {variable: _load_secret(variable, block) for variable, block in case.secrets.items()}
    reference = case.reference and replace(case.reference, secrets=values)
    return replace(case, candidate=replace(case.candidate, secrets=values), reference=reference)


def _load_secret(variable: str, block: str) -> str:
    try:
        secret: Any = Secret.load(block.removeprefix("secret/"))
    except ValueError:
        raise MachineError(
            f"{variable} is to come from the Secret block `{block}`, which this Prefect server lacks. "
            "Create it under Blocks in the UI."
        ) from None
    value = secret.get()
    return value if isinstance(value, str) else json.dumps(value)
