"""A case's phases, each as a task run of its own."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from prefect import State, Task
from prefect.blocks.system import Secret
from prefect.cache_policies import NO_CACHE
from prefect.states import Completed, Failed

from instep.cases.attempts import Phase, Site, not_started, run_case
from instep.cases.outcomes import Outcome
from instep.cases.run import Run
from instep.errors import MachineError
from instep.records.results import CheckResult, Verdict
from instep.records.setups import Training
from instep.render.words import printable
from instep.suite.cases import Case
from instep.tasks.progress import say

T = TypeVar("T")

PURPOSES = {
    "provision": "Waits for devices that no other run holds.",
    "preflight": "Proves the collectives on the provisioned ranks.",
    "train": "Runs the script on one side, in child processes.",
    "collect": "Gathers the trainings' histories into one frame.",
    "check": "Judges one check.",
    "publish": "Makes artifacts and reports, and sends notices.",
    "prune": "Removes the bulk of old runs.",
}


def as_task(kind: str, name: str, work: Callable[[], T], ending: Callable[[T], State[Any]] | None = None) -> T:
    """Does the work as a task run. Only its state goes to Prefect: the run's folder holds all that a retry needs."""
    values: list[T] = []

    def body() -> State[Any]:
        values.append(work())
        return ending(values[0]) if ending else Completed()

    task = Task(
        body,
        name=kind,
        description=PURPOSES[kind],
        task_run_name=lambda: printable(name),  # a string would be taken for a template
        cache_policy=NO_CACHE,
        persist_result=False,
        retries=0,
    )
    state = task(return_state=True)
    if not values:
        state.result()  # raises what the work raised
    return values[0]


def reuse_or_run(run: Run, case: Case) -> Outcome | None:
    """None if the run was stopped meanwhile."""
    if outcome := run.reusable(case):
        say(f"{case.name}: passed in attempt {outcome.attempt} and has not changed, so it is not trained again")
        run.record(outcome, reused=True)
        return outcome
    try:
        outcome = _run(run, _with_secrets(case))
    except (MachineError, OSError) as error:
        if run.stopped.is_set():
            return None
        outcome = not_started(case, error)
    say(f"{case.name}: {outcome.verdict}")
    run.record(outcome)
    return outcome


def _run(run: Run, case: Case) -> Outcome:
    def progress(line: str) -> None:
        say(f"{case.name}: {line}")

    def ending(value: object) -> State[Any]:
        if isinstance(value, CheckResult):
            message = value.summary
            passed = value.verdict == Verdict.PASS
            return Completed(message=message) if passed else Failed(name=value.verdict.capitalize(), message=message)
        if isinstance(value, Training) and not value.ok:
            return Failed(message=value.message)
        return Completed()

    def perform(phase: Phase, label: str, work: Callable[[], T]) -> T:
        return as_task(phase, f"{case.name}: {phase} {label}", work, ending)

    site = Site(
        engine=run.engine(progress),
        cpu=run.cpu,
        require_gpus=run.suite.settings.require_gpus,
        progress=progress,
        cancelled=run.stopped.is_set,
        perform=perform,
        proofs={} if run.on_cluster else run.proofs,  # on a cluster, each case may get other nodes
    )
    return run_case(case, run.folder.case(case.name), site)


def _with_secrets(case: Case) -> Case:
    secrets = {variable: _load_secret(variable, block) for variable, block in case.secrets.items()}
    reference = case.reference and replace(case.reference, secrets=secrets)
    return replace(case, candidate=replace(case.candidate, secrets=secrets), reference=reference)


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
