"""The flow as `instep run` starts it: in this process, with its progress on the terminal."""

import logging
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from uuid import UUID

# Prefect's own lines still reach its server. It reads this as it is imported.
os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")

from prefect.client.orchestration import get_client
from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterId
from prefect.client.schemas.sorting import TaskRunSort
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker

from instep.errors import InputError, MachineError
from instep.flows.validate import NotPassed, validate
from instep.records.results import Result, Verdict
from instep.server.services import Service, connected
from instep.tasks.progress import PROGRESS
from instep.tasks.publish import LAST_TASK

STORE_SECONDS = 20
_PAGE = 200


def run_here(suite: str, cases: list[str], checks: list[str]) -> Result:
    PROGRESS.addHandler(logging.StreamHandler(sys.stderr))
    with connected() as server, _ended_with(server):
        try:
            state = validate(suite, cases or None, checks or None, return_state=True)
        except Exception as error:
            raise MachineError(f"Prefect could not run the flow: {type(error).__name__}: {error}") from None
        finally:
            EventsWorker.drain_all(timeout=STORE_SECONDS)
            APILogWorker.drain_all(timeout=STORE_SECONDS)
        if server and state.state_details.flow_run_id:
            _await_task_runs(state.state_details.flow_run_id)
        ending = state.result(raise_on_failure=False)
    if isinstance(ending, Result | NotPassed):
        return ending if isinstance(ending, Result) else ending.result
    raise ending if isinstance(ending, InputError) else MachineError(f"The flow broke. {state.message}")


@contextmanager
def _ended_with(server: Service | None) -> Iterator[None]:
    """Without its server, Prefect retries each call for a minute, with the password, whoever has the port."""
    over = threading.Event()

    def watch(server: Service) -> None:
        try:
            while not over.wait(0.2):
                server.verify()
        except MachineError as error:
            print(f"instep: {error}", file=sys.stderr, flush=True)
            server.process.stop()
            os._exit(Verdict.ERROR.exit_code)  # the trainings end with this process, and finished cases are stored

    if server:
        threading.Thread(target=watch, args=(server,), daemon=True).start()
    try:
        yield
    finally:
        over.set()


def _await_task_runs(flow_run: UUID) -> None:
    """A server stores task runs a moment after they end, and loses them if it is stopped before."""
    of_this_run = FlowRunFilter(id=FlowRunFilterId(any_=[flow_run]))
    deadline = time.monotonic() + STORE_SECONDS
    with get_client(sync_client=True) as client:
        while time.monotonic() < deadline:
            newest = client.read_task_runs(
                flow_run_filter=of_this_run, sort=TaskRunSort.EXPECTED_START_TIME_DESC, limit=_PAGE
            )
            if any(task.name == LAST_TASK for task in newest) and all(
                task.state and task.state.is_final() for task in newest
            ):
                return
            time.sleep(0.2)
