"""The flow `validate`: every case of a suite, then the reports, then the verdict."""

from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any

from prefect import State, flow
from prefect.states import Completed, Crashed, Failed

from instep.cases.run import Run
from instep.errors import InputError, MachineError
from instep.flows.case import validate_case
from instep.records.results import Result, Verdict
from instep.render.words import gravest_first, tally, trouble
from instep.runs.pruning import under_way
from instep.suite.cases import Case
from instep.tasks.logs import Ending
from instep.tasks.progress import say
from instep.tasks.provision import start_run
from instep.tasks.publish import harmless, publish_case, publish_run, reports_kept_true
from instep.tasks.worker import tied_to_worker


class NotPassed(Ending):
    """What the flow raises for any verdict but a pass."""

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        return f"{tally(self.result)}. {trouble(gravest_first(self.result.checks)[0])}"


@flow(name="validate", persist_result=False)
def validate(suite: str = "demo", cases: list[str] | None = None, checks: list[str] | None = None) -> State[Any]:
    """Trains each case of a suite beside its reference, checks it, and publishes the verdicts.

    Args:
        suite: The path of a suite file on the worker's machine, or the name of a ready suite.
        cases: The names of the cases to run. Leave it empty to run them all.
        checks: The kinds of check to run, such as `steps`. Leave it empty to run them all.
    """
    try:
        run = start_run(suite, cases or (), checks or ())
    except InputError as error:
        return Failed(message=f"Nothing was started. {error}", data=error)

    with under_way(run.folder), tied_to_worker(run.stopped), reports_kept_true(run):
        for batch, width in run.batches():
            _side_by_side(run, batch, width)
        if run.stopped.is_set():
            return Crashed(message="Its worker died, so the trainings were stopped. Retry takes up the rest.")
        result = publish_run(run)

    if result.verdict == Verdict.PASS:
        return Completed(message=tally(result), data=result)
    ending = NotPassed(result)
    return Failed(name=result.verdict.capitalize(), message=str(ending), data=ending)


def _side_by_side(run: Run, cases: list[Case], width: int) -> None:
    # Threads of our own, not submitted tasks: a case holds its devices across several tasks, and Prefect doesn't stop
    # a submitted task when the run is cancelled.
    with ThreadPoolExecutor(width) as threads:
        try:
            for future in [threads.submit(copy_context().run, _one_case, run, case) for case in cases]:
                future.result()
        except BaseException:  # cancelled, or Ctrl-C
            run.stopped.set()
            raise


def _one_case(run: Run, case: Case) -> None:
    if run.stopped.is_set():
        return
    if outcome := run.reusable(case):
        say(f"{case.name}: passed in attempt {outcome.attempt} and has not changed, so it is not trained again")
        run.record(outcome, reused=True)
    else:
        try:
            outcome = validate_case(run, case)
        except (MachineError, OSError):  # it was stopped meanwhile
            return
        say(f"{case.name}: {outcome.verdict}")
        run.record(outcome)
    with harmless(run, f"{case.name}: publish"):
        publish_case(run, outcome)
