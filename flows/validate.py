"""The flow `validate`: every case of a suite, then the reports, then the verdict."""

from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any

from prefect import State, flow
from prefect.runtime import flow_run
from prefect.states import Completed, Crashed, Failed

from instep.cases.run import Run, ready_suite
from instep.errors import InputError
from instep.records.results import Result, Verdict
from instep.render.words import tally
from instep.suite.cases import Case
from instep.tasks import cases as case_tasks
from instep.tasks import publish
from instep.tasks.worker import tied_to_worker


class NotPassed(Exception):
    """What the flow raises for any verdict but a pass."""

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        return tally(self.result)


@flow(name="validate", persist_result=False)
def validate(suite: str = "demo", cases: list[str] | None = None) -> State[Any]:
    """Trains each case of a suite beside its reference, checks it, and publishes the verdicts.

    Args:
        suite: The path of a suite file on the worker's machine, or the name of a ready suite.
        cases: The names of the cases to run. Leave it empty to run them all.
    """
    try:
        run = Run(ready_suite(suite, cases or ()), mark=str(flow_run.id)[-8:], attempt=flow_run.run_count)
    except InputError as error:
        return Failed(message=f"Nothing was started. {error}", data=error)

    with run.under_way(), tied_to_worker(run.stopped):
        for batch, width in run.batches():
            _side_by_side(run, batch, width)
        if run.stopped.is_set():
            return Crashed(message="Its worker died, so the trainings were stopped. Retry takes up the rest.")
        result = publish.conclude(run)

    if result.verdict == Verdict.PASS:
        return Completed(message=tally(result), data=result)
    return Failed(name=result.verdict.capitalize(), message=tally(result), data=NotPassed(result))


def _side_by_side(run: Run, cases: list[Case], width: int) -> None:
    # Threads of our own, not submitted tasks: a case holds its devices across several tasks, and Prefect would roll
    # back the tasks nested in one that fails.
    with ThreadPoolExecutor(width) as threads:
        try:
            for future in [threads.submit(copy_context().run, _one_case, run, case) for case in cases]:
                future.result()
        except BaseException:  # cancelled, or Ctrl-C
            run.stopped.set()
            raise


def _one_case(run: Run, case: Case) -> None:
    if not run.stopped.is_set() and (outcome := case_tasks.reuse_or_run(run, case)):
        publish.case(run, outcome)
