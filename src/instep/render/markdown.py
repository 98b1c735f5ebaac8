"""Results as Markdown, in the forms that Prefect's UI renders."""

import re
from collections.abc import Sequence

from instep.render.plots import plots_of
from instep.render.words import describe, in_order, label, printable
from instep.results import CheckResult, worst


def text(words: str) -> str:
    """Users' words, with every character that could start markup written as an entity."""
    line = " ".join(printable(words).split())
    return re.sub(r"[\\`*_\[\]<>|&~#!$@]|^[-+]|:(?=//)|(?<=www)\.", lambda match: f"&#{ord(match[0])};", line)


def verbatim(lines: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", lines))])
    return f"{fence}\n{printable(lines).rstrip()}\n{fence}"


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    cells = [header, ["---"] * len(header), *([text(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(row)} |" for row in cells)


def case_page(name: str, checks: list[CheckResult], remarks: Sequence[str] = ()) -> str:
    """One case: each check's findings, its figures beside their limits, and its plots."""
    parts = [f"# {worst(check.verdict for check in checks).upper()}: {text(name)}", *map(text, remarks)]
    for check in checks:
        parts += [f"## {text(check.check)}: {label(check)}", text(check.summary)]
        for finding in in_order(check.findings):
            headline, *rest = describe(finding)
            parts += [f"**{text(headline)}**", _bullets(rest)]
        if check.figures:
            rows = [(figure.name, figure.observed, figure.limit, figure.verdict) for figure in check.figures]
            parts.append(table(("Figure", "Observed", "Limit", "Verdict"), rows))
        parts += [f"![{text(plot.caption)}]({plot.uri})\n\n*{text(plot.caption)}*" for plot in plots_of(check)]
        parts += [_bullets(check.details), verbatim(check.log) if check.log.strip() else ""]
    return "\n\n".join(part for part in parts if part) + "\n"


def _bullets(lines: Sequence[str]) -> str:
    return "\n".join(f"- {text(line)}" for line in lines if line.strip())
