"""Registers what deployments/ defines, for each suite. Doing it again replaces that suite's, and no other's."""

import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import islice, pairwise, takewhile
from pathlib import Path
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from cronsim import CronSim
from filelock import FileLock
from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.actions import DeploymentScheduleCreate, WorkPoolCreate
from prefect.client.schemas.filters import FlowFilter, FlowFilterName
from prefect.client.schemas.schedules import CronSchedule
from prefect.events.schemas.automations import AutomationCore
from prefect.exceptions import ObjectNotFound
from prefect.settings import get_current_settings
from prefect.utilities.processutils import command_to_string
from prefect.workers.process import ProcessWorker
from ruamel.yaml import YAML

from instep import deployments
from instep.errors import InputError
from instep.flows.validate import validate
from instep.records import store
from instep.server.names import Names, allot
from instep.suite.load import Suite, ready_suites
from instep.suite.models import Schedule

LATE = timedelta(hours=1)  # how long after its time a nightly run is missed


@dataclass(frozen=True)
class Registered:
    suite: Suite
    names: Names
    is_scheduled: bool  # its schedule may have been switched off in the UI
    warnings: list[str]


def register(suites: Sequence[Suite], pool: str, *, is_alone: bool) -> list[Registered]:
    """`is_alone` says that no other `instep up` uses the server's database."""
    # Or two that start together would both take the plain names.
    with FileLock(get_current_settings().home / "instep-register.lock"), get_client(sync_client=True) as client:
        _ensure_pool(client, pool)
        flow, taken = client.create_flow(validate), _suites_there(client)
        allotted = allot(suites, taken, is_alone=is_alone)
        done = [_register(client, flow, suite, names, pool, taken.get(names)) for names, suite in allotted.items()]
    done[0].warnings.extend(
        f"validate/{names.deployment('nightly')} won't run, as no instep up has its suite {path}. Name that too, or "
        "delete its deployments and automations in the UI."
        for names, path in taken.items()
        if is_alone and names not in allotted
    )
    return done


def _suites_there(client: SyncPrefectClient) -> dict[Names, Path]:
    found = {}
    for each in client.read_deployments(flow_filter=FlowFilter(name=FlowFilterName(any_=[validate.name]))):
        if name := re.fullmatch("(?:nightly|on-demand)(?:-(.+))?", each.name):
            suite = str(each.parameters.get("suite", "demo"))
            found[Names(name[1] or "")] = ready_suites().get(suite, Path(suite))
    return found


def _register(
    client: SyncPrefectClient, flow: UUID, suite: Suite, names: Names, pool: str, before: Path | None
) -> Registered:
    entries = _read("prefect.yaml")["deployments"]
    ids = {entry["name"]: _deploy(client, flow, entry, suite, names, pool) for entry in entries}
    blocks = {slug: _find_block(client, slug) for slug in suite.settings.notify}
    for entry in _read("automations.yaml"):
        entry["name"] = names.automation(entry["name"])
        if notice := entry.get("notice"):
            notice["body"] = notice["body"].replace("$nightly", names.deployment("nightly"))
        _automate(client, entry, ids, list(filter(None, blocks.values())), suite.settings.schedule)
    warnings = [
        f"There is no block {slug} yet. Create it under Blocks in the UI, then start instep up again."
        for slug, block in blocks.items()
        if not block
    ]
    if before and before.resolve() != suite.path.resolve():
        warnings.append(
            f"validate/nightly and its alerts were those of {before}, which nothing was serving. "
            "To run that suite too, name it after this one."
        )
    nightly = client.read_deployment(ids["nightly"])
    return Registered(suite, names, not nightly.paused and any(each.active for each in nightly.schedules), warnings)


def _read(name: str) -> Any:
    return YAML(typ="safe").load(Path(deployments.__file__).with_name(name))


def _ensure_pool(client: SyncPrefectClient, name: str) -> None:
    try:
        kind = client.read_work_pool(name).type
    except ObjectNotFound:
        template = ProcessWorker.get_default_base_job_template()
        kind = client.create_work_pool(WorkPoolCreate(name=name, type="process", base_job_template=template)).type
    if kind != "process":
        raise InputError(f"The work pool {name} is of type {kind}, not process. Name another with --pool.")


def _deploy(
    client: SyncPrefectClient, flow: UUID, entry: dict[str, Any], suite: Suite, names: Names, pool: str
) -> UUID:
    variables = entry["work_pool"]["job_variables"]
    cron = CronSchedule(cron=suite.settings.schedule.cron, timezone=suite.settings.schedule.timezone)
    return client.create_deployment(
        flow,
        names.deployment(entry["name"]),
        description=entry["description"],
        entrypoint=entry["entrypoint"],
        parameters={"suite": str(suite.path)},
        parameter_openapi_schema=validate.parameters.model_dump_for_openapi(),
        schedules=[DeploymentScheduleCreate(schedule=cron, slug=each["slug"]) for each in entry.get("schedules", [])],
        work_pool_name=pool,
        work_queue_name=names.queue,
        pull_steps=[],
        job_variables={
            "env": variables["env"] | {"INSTEP_HOME": str(store.home())},
            "working_dir": str(Path.cwd()),  # so that a relative `suite` means what it does in this shell
            "command": command_to_string([sys.executable, "-P", "-m", "prefect.engine"]),
        },
    )


def _find_block(client: SyncPrefectClient, slug: str) -> UUID | None:
    kind, name = slug.split("/")
    try:
        return client.read_block_document_by_name(name, kind, include_secrets=False).id
    except ObjectNotFound:
        return None


def _automate(
    client: SyncPrefectClient, entry: dict[str, Any], ids: dict[str, UUID], blocks: list[UUID], schedule: Schedule
) -> None:
    actions = entry.get("actions") or [
        {"type": "send-notification", "block_document_id": block, **entry["notice"]} for block in blocks
    ]
    trigger = entry["trigger"] | {
        "type": "event",
        "match": {"prefect.resource.id": "prefect.flow-run.*"},
        "match_related": {"prefect.resource.id": [f"prefect.deployment.{ids[name]}" for name in entry["deployments"]]},
    }
    if trigger.get("within") == "schedule":
        trigger["within"] = longest_gap(schedule) + LATE
    wanted = AutomationCore(name=entry["name"], description=entry["description"], trigger=trigger, actions=actions)
    existing = client.read_automations_by_name(wanted.name)
    if not actions:
        for automation in existing:
            client.delete_automation(automation.id)
    elif not existing:
        client.create_automation(wanted)
    elif _essence(existing[0]) != _essence(wanted):  # an update would restart its clocks
        client.update_automation(existing[0].id, wanted)


def _essence(automation: AutomationCore) -> object:
    return automation.actions, automation.trigger.model_dump(exclude={"id"})


def longest_gap(schedule: Schedule) -> timedelta:
    """The longest wait between two runs to come: a weekend, for a suite that runs on weekdays."""
    now = datetime.now(ZoneInfo(schedule.timezone))
    times = takewhile(lambda time: time.year < now.year + 100, CronSim(schedule.cron, now))
    seconds = (time.timestamp() for time in islice(times, 12_000))
    return timedelta(seconds=max((later - earlier for earlier, later in pairwise(seconds)), default=86_400))
