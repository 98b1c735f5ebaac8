"""Trends for the terminal, as Markdown, and as a page that needs no other file."""

from collections.abc import Sequence
from html import escape

from instep.records.numbers import short
from instep.records.results import CheckResult
from instep.render import markdown
from instep.render.history import aligned, sparkline
from instep.render.plots import Plot, plots_of
from instep.render.words import printable

MAX_PLOTS = 24  # in one artifact or page


def _changes(check: CheckResult) -> list[str]:
    findings = sorted(check.findings, key=lambda finding: finding.step or 0)
    return [f"{finding.message} {finding.hint}".strip() for finding in findings]


def as_text(checks: Sequence[CheckResult]) -> str:
    blocks = []
    for check in checks:
        rows = [
            (one.metric, short(one.values[0]), short(one.values[-1]), sparkline(one.values, 48)) for one in check.curves
        ]
        table = aligned([("metric", "first", "last", ""), *rows])
        blocks.append("\n".join([f"{check.case}: {check.summary}", *table, *_changes(check)]))
    return printable("\n\n".join(blocks))


def _with_plots(checks: Sequence[CheckResult], most: int) -> list[tuple[CheckResult, list[Plot]]]:
    """The cases that changed most lately come first, as the plots may run out."""
    shown = []
    for check in sorted(checks, key=lambda check: -max((note.step or 0 for note in check.findings), default=-1)):
        plots = plots_of(check) if most > 0 else []
        most -= len(plots)
        shown.append((check, plots))
    return shown


def as_markdown(checks: Sequence[CheckResult]) -> str:
    parts = ["# Trends"]
    for check, plots in _with_plots(checks, MAX_PLOTS):
        parts += [f"## {markdown.text(check.case)}", markdown.text(check.summary)]
        parts.append("\n".join(f"- {markdown.text(change)}" for change in _changes(check)))
        parts += [f"![{markdown.text(plot.caption)}]({plot.uri})" for plot in plots]
    if sum(len(check.curves) for check in checks) > MAX_PLOTS:
        parts.append("For the plots that are not here, run `instep trend SUITE --case NAME`.")
    return "\n\n".join(filter(None, parts)) + "\n"


def as_page(title: str, checks: Sequence[CheckResult]) -> str:
    parts = [f"<h1>Trends of {escape(title)}</h1>"]
    for check, plots in _with_plots(checks, MAX_PLOTS):
        parts.append(f"<h2>{escape(check.case)}</h2><p>{escape(check.summary)}</p>")
        parts.append(f"<ul>{''.join(f'<li>{escape(change)}</li>' for change in _changes(check))}</ul>")
        parts += [f'<img src="{plot.uri}" alt="{escape(plot.caption)}">' for plot in plots]
        if not plots:
            parts.append("<p>Choose this case with <code>--case</code> to plot it.</p>")
    style = "body{font-family:system-ui,sans-serif;max-width:50rem;margin:2rem auto}img{max-width:100%}"
    head = f'<meta charset="utf-8"><title>Trends of {escape(title)}</title><style>{style}</style>'
    return printable(f'<!doctype html>\n<html lang="en">{head}\n' + "\n".join(parts) + "\n</html>\n")
