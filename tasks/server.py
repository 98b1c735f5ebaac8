"""What the flow asks of Prefect's server before it publishes."""

from contextlib import suppress
from uuid import UUID

import httpx
from prefect import State
from prefect.client.orchestration import get_client
from prefect.client.schemas import filters
from prefect.client.schemas.objects import StateType
from prefect.client.schemas.sorting import FlowRunSort
from prefect.runtime import deployment, flow_run

from instep.cases.run import Run
from instep.errors import InputError
from instep.records import store
from instep.suite.load import find_suite

# The states that deployments/automations.yaml tells of.
_WITHOUT_VERDICT = ("Crashed", "Failed", "TimedOut")
_ENDINGS = [StateType.COMPLETED, StateType.FAILED, StateType.CRASHED]  # nobody is told of a cancelled run
_LOOK_BACK = 50


def report_path(run: Run) -> str | None:
    """Where this server shows the run's report, if it is one that instep started with the same INSTEP_HOME."""
    path = f"/reports/{run.folder.report.relative_to(store.runs_folder())}"
    with get_client(sync_client=True) as client, suppress(httpx.HTTPError):
        client.request("HEAD", path).raise_for_status()  # type: ignore[arg-type]
        return path
    return None


def follows_a_crash(run: Run) -> bool:
    """Whether the suite's last attempt or run in a deployment ended without a verdict."""
    last = (_last_attempt() or _last_run(run)) if deployment.id else None
    return last is not None and last.name in _WITHOUT_VERDICT


def _last_attempt() -> State | None:
    with get_client(sync_client=True) as client:
        states = [state for state in client.read_flow_run_states(UUID(flow_run.id)) if state.type in _ENDINGS]
    return max(states, key=lambda state: state.timestamp, default=None)


def _last_run(run: Run) -> State | None:
    endings = filters.FlowRunFilterState(type=filters.FlowRunFilterStateType(any_=_ENDINGS))
    deployed = filters.FlowRunFilterDeploymentId(is_null_=False)
    with get_client(sync_client=True) as client:
        ended = client.read_flow_runs(
            flow_filter=filters.FlowFilter(name=filters.FlowFilterName(any_=[flow_run.flow_name])),
            flow_run_filter=filters.FlowRunFilter(state=endings, deployment_id=deployed),
            sort=FlowRunSort.EXPECTED_START_TIME_DESC,
            limit=_LOOK_BACK,
        )
    for other in ended:
        with suppress(InputError):
            if find_suite(str(other.parameters.get("suite"))) == run.suite.path:
                return other.state
    return None
