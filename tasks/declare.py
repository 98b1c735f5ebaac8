"""What all of instep's tasks have in common."""

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar

from prefect import State, Task
from prefect.cache_policies import NO_CACHE
from prefect.context import FlowRunContext
from prefect.futures import PrefectFuture
from prefect.states import Failed
from prefect.transactions import CommitMode, transaction
from prefect.utilities.annotations import quote
from prefect.utilities.engine import link_state_to_task_run_result

from instep.cases.job import CaseJob
from instep.cases.outcomes import Outcome
from instep.records.results import CheckResult, Verdict
from instep.records.setups import Training
from instep.render.words import gravest_first, printable, trouble
from instep.tasks.logs import Ending

P = ParamSpec("P")
R = TypeVar("R")


class NotWell(Ending):
    """Carries a failed check, or a broken training, through a task run that Prefect is to show as failed."""

    def __init__(self, value: CheckResult | Outcome | Training, state: str, message: str) -> None:
        super().__init__(message)
        self.value, self.state = value, state


class _Task(Task[P, R]):
    """A call returns its value also where that fails the task run: a failed check is a result, not an error."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not FlowRunContext.get():
            return inspect.unwrap(self.fn)(*args, **kwargs)
        if kwargs.get("return_state"):
            return super().__call__(*args, **kwargs)
        awaited = [*args, *(kwargs.get("wait_for") or ())]
        kwargs["wait_for"] = [*_edges_from(awaited), *filter(_is_prefects, awaited)]
        # Eager, or a task that fails would roll back the trainings that it has made.
        with transaction(commit_mode=CommitMode.EAGER):
            state = super().__call__(*map(_quoted, args), **kwargs, return_state=True)
        try:
            value: Any = state.result()
        except NotWell as ending:
            value = ending.value
        with contextlib.suppress(TypeError):  # None, or a list
            weakref.finalize(value, _made_by.pop, id(value), None)
            link_state_to_task_run_result(state, _made_by.setdefault(id(value), _TaskRunMark()))
        return value


class _TaskRunMark:
    """Stands for a task run in `wait_for`. Its state can't: a failed one would hold the next task back."""


_made_by: dict[int, _TaskRunMark] = {}  # by the id of the value that the task run returned


def _edges_from(values: Iterable[object]) -> list[_TaskRunMark]:
    made = [value for value in values if id(value) in _made_by]
    # Every task takes the job, so its edge is drawn only where there is no other.
    return [_made_by[id(value)] for value in [each for each in made if not isinstance(each, CaseJob)] or made]


def _is_prefects(value: object) -> bool:
    return isinstance(value, PrefectFuture | State)


def _quoted(value: object) -> object:
    """Or Prefect would search inside it, and draw an edge for every string that two results share."""
    return value if _is_prefects(value) else quote(value)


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
    if isinstance(value, CheckResult | Outcome) and value.verdict != Verdict.PASS:
        check = gravest_first(value.checks)[0] if isinstance(value, Outcome) else value
        return NotWell(value, value.verdict.capitalize(), trouble(check))
    return NotWell(value, "Failed", value.message) if isinstance(value, Training) and not value.ok else None
