"""Artifacts, reports and notices. None of them can change a verdict: what fails here becomes a remark."""

import asyncio
import inspect
import logging
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urljoin

from prefect.artifacts import create_link_artifact, create_markdown_artifact, create_table_artifact
from prefect.blocks.core import Block
from prefect.runtime import deployment, flow_run

from instep.cases.outcomes import Outcome
from instep.cases.run import Run
from instep.records import store
from instep.records.folders import write_whole
from instep.records.results import CheckResult, Result
from instep.render import markdown
from instep.render.html import as_html
from instep.render.junit import as_junit
from instep.render.notice import Notice, notice_of
from instep.render.words import gist, gravest_first, label, printable
from instep.runs import past
from instep.runs.owners import checkout_top
from instep.runs.store import write_result
from instep.runs.trends import trend_checks
from instep.tasks import server
from instep.tasks.declare import task
from instep.tasks.progress import say

LAST_TASK = "publish result"
NOTICE_SECONDS = 60


@task("{outcome.case}: publish")
def publish_case(run: Run, outcome: Outcome) -> None:
    """A Markdown artifact with the case's findings, figures and plots."""
    about = run.describe(outcome)
    remarks = [*about["remarks"], *([f"Ran on {about['devices']['description']}."] if "devices" in about else [])]
    page = markdown.case_page(outcome.case, outcome.checks, remarks)
    page += f"\nTo run it again:\n\n{markdown.verbatim(about['reproduce'])}\n"
    description = markdown.text(f"{outcome.verdict.upper()}: {outcome.case} (attempt {run.attempt})")
    create_markdown_artifact(page, key=_key(run.suite.name, "case", outcome.case), description=description)


@task("publish verdicts")
def publish_verdicts(result: Result) -> None:
    """A table artifact with a row for each check."""
    rows = [
        {"verdict": label(each), "case": printable(each.case), "check": each.check, "summary": printable(gist(each))}
        for each in gravest_first(result.checks)
    ]
    description = markdown.verdicts_description(result)
    create_table_artifact(rows, key=_key(result.about["suite"], "verdicts"), description=description)


@task("publish trends")
def publish_trends(run: Run) -> list[CheckResult]:
    """An artifact that plots each figure over the suite's past runs."""
    if trends := trend_checks(run.suite.owner):
        changes = sum(len(trend.findings) for trend in trends)
        description = f"Trends (attempt {run.attempt}). Changes of level: {changes}."
        create_markdown_artifact(
            markdown.trends_page(trends), key=_key(run.suite.name, "trends"), description=description
        )
    return trends


@task("publish report")
def publish_report(run: Run, trends: Sequence[CheckResult] = ()) -> None:
    """report.html, in the run's folder, and an artifact that leads to it."""
    write_whole(run.folder.report, as_html(run.result(), list(trends)))
    run.about["report"] = str(run.folder.report)
    say(f"report: {run.folder.report}")
    base = run.suite.settings.report_url
    # An address without a host still leads there through a tunnel to another port.
    link = f"{base}/{run.folder.report.relative_to(store.runs_folder())}" if base else server.report_path(run)
    if link and (base or deployment.id):  # a temporary server is gone before anyone could click
        run.about["report_url"] = urljoin(flow_run.ui_url or "", link)
    if link:
        description = f"The whole report (attempt {run.attempt})"
        create_link_artifact(link, "Open the report", _key(run.suite.name, "report"), description)


@task("publish notice to {slug}")
def notify(slug: str, notice: Notice) -> None:
    """Sends it through a notification block."""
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


@task("prune old runs")
def prune(run: Run) -> None:
    """Removes the bulk of old runs."""
    baselines = [path for each in run.suite.cases if (path := each.full.baseline_path)]
    past.prune(run.suite.owner, run.suite.settings.keep.runs, baselines)


@task(LAST_TASK)
def publish_result(run: Run) -> None:
    """result.json and junit.xml, in the run's folder."""
    _write_results(run)


def _write_results(run: Run) -> None:
    result = run.result()
    write_result(run.folder.result, result)
    write_whole(run.folder.junit, as_junit(result, checkout_top(Path(run.suite.owner.folder))))


@contextmanager
def reports_kept_true(run: Run) -> Iterator[None]:
    """A retry's files never show the attempt before it, and those of a run that is cut short show how far it came."""

    def write() -> None:
        with harmless(run, "publish report"):
            _write_results(run)
            write_whole(run.folder.report, as_html(run.result()))

    if run.attempt > 1:
        write()
    try:
        yield
    finally:
        if run.stopped.is_set():
            write()


def publish_run(run: Run) -> Result:
    """All that is published of a whole run."""
    run.about["flow_run"] = flow_run.id
    trends: list[CheckResult] = []
    with harmless(run, "publish verdicts"):
        publish_verdicts(run.result(), wait_for=list(run.outcomes.values()))
    with harmless(run, "publish trends"):
        trends = publish_trends(run)
    with harmless(run, "publish report"):
        publish_report(run, trends)
    follows_a_crash = False
    with harmless(run, "publish notice"):
        follows_a_crash = bool(run.suite.settings.notify) and server.follows_a_crash(run)
    if notice := notice_of(run.result(), flow_run.ui_url if deployment.id else None, follows_a_crash=follows_a_crash):
        for block in run.suite.settings.notify:
            with harmless(run, f"publish notice to {block}"):
                notify(block, notice)
    with harmless(run, "prune old runs"):
        prune(run)
    with harmless(run, LAST_TASK):
        publish_result(run)
    return run.result()


@contextmanager
def harmless(run: Run, name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        run.remarks.append(f"The task `{name}` failed, which changes no verdict: {error}")
        say(run.remarks[-1], logging.WARNING)


def _key(*names: str) -> str:
    """Prefect's keys hold lower-case letters, digits and dashes. Names that differ in anything else get a checksum."""
    name = "-".join(names)
    plain = re.sub("[^a-z0-9]+", "-", name.lower()).strip("-")[:80]
    return plain if plain == name else f"{plain}-{zlib.crc32(name.encode()):08x}"
