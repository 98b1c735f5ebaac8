"""Artifacts, reports and notices. None of them can change a verdict: what fails here becomes a remark."""

import asyncio
import inspect
import logging
import re
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

from prefect.artifacts import create_markdown_artifact, create_table_artifact
from prefect.blocks.core import Block
from prefect.runtime import deployment, flow_run

from instep.cases.outcomes import Outcome
from instep.cases.run import Run
from instep.records.folders import write_whole
from instep.records.results import CheckResult, Result
from instep.render import markdown
from instep.render.html import as_html
from instep.render.junit import as_junit
from instep.render.notice import Notice, notice_of
from instep.render.words import gist, label, printable, tally
from instep.runs import past
from instep.runs.owners import Owner
from instep.runs.store import write_result
from instep.runs.trends import trend_checks
from instep.tasks.cases import as_task
from instep.tasks.progress import say

LAST_TASK = "publish result"
NOTICE_SECONDS = 60


def case(run: Run, outcome: Outcome) -> None:
    def publish() -> None:
        about = run.describe(outcome)
        remarks = [*about["remarks"], *([f"Ran on {about['devices']['description']}."] if "devices" in about else [])]
        page = markdown.case_page(outcome.case, outcome.checks, remarks)
        page += f"\nTo run it again:\n\n{markdown.verbatim(about['reproduce'])}\n"
        description = markdown.text(f"{outcome.verdict.upper()}: {outcome.case}")
        create_markdown_artifact(page, key=_key(run.suite.name, "case", outcome.case), description=description)

    _attempt(run, "publish", f"{outcome.case}: publish", publish)


def conclude(run: Run) -> Result:
    """Publishes the whole run, and returns its result."""
    settings, folder = run.suite.settings, run.folder
    run.about["flow_run"] = flow_run.id
    _attempt(run, "publish", "publish verdicts", lambda: _verdict_table(run.result()))
    trends: list[CheckResult] = []
    _attempt(run, "publish", "publish trends", lambda: trends.extend(_trends(run.suite.owner)))
    _attempt(run, "publish", "publish report", lambda: _report(run, trends))
    link = flow_run.ui_url if deployment.id else None  # a temporary server is gone before anyone could click
    if notice := notice_of(run.result(), link):
        for block in settings.notify:
            _attempt(run, "publish", f"publish notice to {block}", partial(_notify, block, notice))
    baselines = [path for each in run.suite.cases if (path := each.full.baseline_path)]
    _attempt(run, "prune", "prune old runs", lambda: past.prune(run.suite.owner, settings.keep.runs, baselines))

    def write_files() -> None:
        write_result(folder.result, run.result())
        write_whole(folder.junit, as_junit(run.result()))

    _attempt(run, "publish", LAST_TASK, write_files)
    return run.result()


def _attempt(run: Run, kind: str, name: str, work: Callable[[], object]) -> None:
    try:
        as_task(kind, name, work)
    except Exception as error:
        run.remarks.append(f"The task `{name}` failed, which changes no verdict: {error}")
        say(run.remarks[-1], logging.WARNING)


def _verdict_table(result: Result) -> None:
    rows = [
        {"case": printable(each.case), "check": each.check, "verdict": label(each), "summary": printable(gist(each))}
        for each in result.checks
    ]
    devices = f" Ran on {result.about['devices']}." if result.about["devices"] else ""
    description = markdown.text(f"{result.verdict.upper()}: {tally(result)}.{devices}")
    create_table_artifact(rows, key=_key(result.about["suite"], "verdicts"), description=description)


def _trends(suite: Owner) -> list[CheckResult]:
    if trends := trend_checks(suite):
        changes = sum(len(trend.findings) for trend in trends)
        description = f"Trends. Changes of level: {changes}."
        create_markdown_artifact(markdown.trends_page(trends), key=_key(suite.name, "trends"), description=description)
    return trends


def _report(run: Run, trends: list[CheckResult]) -> None:
    write_whole(run.folder.report, as_html(run.result(), trends))
    run.about["report"] = str(run.folder.report)
    say(f"report: {run.folder.report}")


def _notify(slug: str, notice: Notice) -> None:
    try:
        block: Any = Block.load(slug)
    except ValueError:
        raise LookupError(f"this Prefect server has no block {slug}") from None
    if not hasattr(block, "notify"):
        raise LookupError(f"{slug} is not a notification block")
    try:
        with block.raise_on_failure():  # or some blocks would fail in silence
            if inspect.isawaitable(sending := block.notify(notice.body, subject=printable(notice.subject))):
                asyncio.run(asyncio.wait_for(sending, NOTICE_SECONDS))
    except Exception as error:
        # Only its kind: its text may hold the webhook's address, which is a secret.
        raise ConnectionError(f"the notice was not delivered ({type(error).__name__})") from None


def _key(*names: str) -> str:
    """Prefect's keys hold lower-case letters, digits and dashes. Names that differ in anything else get a checksum."""
    name = "-".join(names)
    plain = re.sub("[^a-z0-9]+", "-", name.lower()).strip("-")[:80]
    return plain if plain == name else f"{plain}-{zlib.crc32(name.encode()):08x}"
