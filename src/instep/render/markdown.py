"""Results as Markdown, in the forms that Prefect's UI renders."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from instep.records.results import CheckResult, Result, Verdict, worst
from instep.render import changes
from instep.render.words import describe, gravest_first, in_order, label, printable, tally, trouble

if TYPE_CHECKING:  # matplotlib is slow to import, and a job summary has no plots
    from instep.render.plots import Plot

MAX_PLOT_BYTES = 1_500_000  # in one page of trends
MAX_SPELLED_OUT = 5

# An underscore inside a word starts nothing, and is common in names: it stays bare, so that the source reads well.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~#$@]|(?<![^\W_])_|_(?![^\W_])|^[-+]|:(?=//)|(?<=www)\.")


def text(words: str) -> str:
    """Users' words on one line, with a backslash before whatever could start markup. Prefect doesn't read entities."""
    return _MARKUP.sub(r"\\\g<0>", " ".join(printable(words).split()))


def verbatim(lines: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", lines))])
    return f"{fence}\n{printable(lines).rstrip()}\n{fence}"


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    cells = [header, ["---"] * len(header), *([text(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(row)} |" for row in cells)


def case_page(name: str, checks: list[CheckResult], remarks: Sequence[str] = ()) -> str:
    """One case: each check's findings, its figures beside their limits, and its plots."""
    from instep.render.plots import plots_of

    parts = [f"# {worst(check.verdict for check in checks).upper()}: {text(name)}", *map(text, remarks)]
    parts += [_section(f"{check.check}: {label(check)}", check, plots_of(check)) for check in checks]
    return "\n\n".join(parts) + "\n"


def verdicts_description(result: Result) -> str:
    """What stands above the table of verdicts. That never wraps a line, so the gravest are spelled out here."""
    devices = f" Ran on {result.about['devices']}." if result.about["devices"] else ""
    headline = text(f"{result.verdict.upper()} (attempt {result.about['attempt']}): {tally(result)}.{devices}")
    troubled = [check for check in gravest_first(result.checks) if check.verdict != Verdict.PASS]
    return "\n\n".join([headline, *(text(trouble(check)) for check in troubled[:MAX_SPELLED_OUT])])


def trends_page(trends: Sequence[CheckResult]) -> str:
    """Cases whose level changed come first, as only the first plots fit into an artifact."""
    from instep.render.plots import plots_of

    parts, room = ["# Trends"], MAX_PLOT_BYTES
    for trend in sorted(trends, key=lambda trend: not trend.findings):
        plots = plots_of(trend) if room > 0 else []
        room -= sum(len(plot.uri) for plot in plots)
        parts.append(_section(trend.case, trend, plots))
    return "\n\n".join([*parts, "The run's report.html has every plot." if room <= 0 else ""])


def _section(heading: str, check: CheckResult, plots: list["Plot"]) -> str:
    parts = [f"## {text(heading)}", text(check.summary)]
    for finding in in_order(check.findings):
        headline, *rest = describe(finding)
        parts += [f"**{text(headline)}**", _bullets(rest)]
    parts += _changes(check)
    if check.figures:
        rows = [(figure.name, figure.observed, figure.limit, figure.verdict) for figure in check.figures]
        parts.append(table(("Figure", "Observed", "Limit", "Verdict"), rows))
    parts += [f"![{text(plot.caption)}]({plot.uri})\n\n*{text(plot.caption)}*" for plot in plots]
    parts += [_bullets(check.details), verbatim(check.log) if check.log.strip() else ""]
    return "\n\n".join(filter(None, parts))


def section_without_plots(heading: str, check: CheckResult) -> str:
    return _section(heading, check, [])


def _bullets(lines: Sequence[str]) -> str:
    return "\n".join(f"- {text(line)}" for line in lines if line.strip())


def _changes(check: CheckResult) -> list[str]:
    if not (since := check.changes):
        return []
    parts = [f"### {text(changes.heading(since))}"]
    for topic in changes.topics(since):
        parts += [text(topic.sentence), _bullets(topic.items)]
    return parts + ([changes.FINDS_THE_COMMIT, verbatim(since.bisect)] if since.bisect else [])
