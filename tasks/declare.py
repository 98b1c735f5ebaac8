"""What all of instep's tasks have in common."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from prefect import Task
from prefect.cache_policies import NO_CACHE
from prefect.context import FlowRunContext
from prefect.states import Failed
from prefect.transactions import CommitMode, transaction
from prefect.utilities.engine import link_state_to_task_run_result

from instep.records.results import CheckResult, Verdict
from instep.records.setups import Training
from instep.render.words import printable

P = ParamSpec("P")
R = TypeVar("R")


class NotWell(Exception):
    """Carries a failed check, or a broken training, through a task run that Prefect is to show as failed."""

    def __init__(self, value: CheckResult | Training, state: str, message: str) -> None:
        super().__init__(message)
        self.value, self.state = value, state


class _Task(Task[P, R]):
    """A call returns its value also where that fails the task run: a failed check is a result, not an error."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not FlowRunContext.get():
            return inspect.unwrap(self.fn)(*args, **kwargs)
        if kwargs.get("return_state"):
            return super().__call__(*args, **kwargs)
        # Eager, or a task that fails would roll back the trainings that it has made.
        with transaction(commit_mode=CommitMode.EAGER):
            state = super().__call__(*args, **kwargs, return_state=True)
        try:
            return state.result()
        except NotWell as ending:
            link_state_to_task_run_result(state, ending.value)  # for the edges to the tasks that take it
            return ending.value


def task(run_name: str) -> Callable[[Callable[P, R]], Task[P, R]]:
    """Prefect's `task`, with `run_name` as a template of the parameters. Outside a flow it is a plain function.

    Nothing is cached or stored in Prefect: the run's folder holds all that a retry needs.
    """

    def name_of(parameters: dict[str, Any]) -> str:
        return printable(run_name.format(**parameters))

    def declare(function: Callable[P, R]) -> Task[P, R]:
        @functools.wraps(function)
        def body(*args: P.args, **kwargs: P.kwargs) -> Any:
            value = function(*args, **kwargs)
            ending = _ending(value)
            return Failed(name=ending.state, message=str(ending), data=ending) if ending else value

        return _Task(
            body,
            task_run_name=name_of,  # type: ignore[arg-type]
            cache_policy=NO_CACHE,
            persist_result=False,
            retries=0,
        )

    return declare


def _ending(value: object) -> NotWell | None:
    if isinstance(value, CheckResult) and value.verdict != Verdict.PASS:
        return NotWell(value, value.verdict.capitalize(), value.summary)
    return NotWell(value, "Failed", value.message) if isinstance(value, Training) and not value.ok else None
