"""A result as text for the terminal."""

import os
import sys

from instep.records.results import CheckResult, Figure, Result
from instep.render import changes
from instep.render.words import describe, in_order, label, news, printable, tally, title

_COLOURS = {"PASS": 32, "FAIL": 31, "ERROR": 35}


def show(result: Result) -> None:
    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(as_text(result, colour=colour).encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:  # a reader such as `head` has left, which must not change the exit code
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def as_text(result: Result, *, colour: bool = False) -> str:
    """A lone check stands by itself. Several, or those of a suite, are named and followed by their joint verdict."""
    if len(result.checks) == 1 and "suite" not in result.about:
        return _block(result.checks[0], result.checks[0].summary, colour)
    blocks = [_block(check, f"{title(check)}: {check.summary}", colour) for check in result.checks]
    ending = [*map(printable, _about(result)), f"{_coloured(result.verdict.upper(), colour)}  {tally(result)}"]
    return "\n\n".join([*blocks, "\n".join(ending)])


def _about(result: Result) -> list[str]:
    about = result.about
    if "suite" not in about:
        return []
    cases = about.get("cases", [])
    lines: list[str] = [f"{case['name']}: {remark}" for case in cases for remark in case["remarks"]] + about.get(
        "remarks", []
    )
    lines += news(result) if any(case["last_run"] for case in cases) else []
    places = (("Ran on", "devices"), ("Logs and histories:", "folder"), ("Report:", "report"))
    return lines + [f"{words} {about[key]}" for words, key in places if about.get(key)]


def explain(check: CheckResult) -> list[str]:
    """The lines below a check's verdict."""
    lines = []
    for finding in in_order(check.findings):
        headline, *rest = describe(finding)
        lines += [headline, *(f"  {line}" for line in rest)]
    lines += _table(check.figures)
    lines += check.details
    lines += changes.as_lines(check.changes) if check.changes else []
    lines += [f"  | {line}".rstrip() for line in check.log.rstrip().splitlines()]
    return [printable(line) for line in lines]


def _block(check: CheckResult, heading: str, colour: bool) -> str:
    return "\n".join([f"{_coloured(label(check), colour)}  {printable(heading)}", *explain(check)])


def _coloured(word: str, colour: bool) -> str:
    return f"\x1b[1;{_COLOURS.get(word, 33)}m{word}\x1b[0m" if colour else word


def _table(figures: list[Figure]) -> list[str]:
    if not figures:
        return []
    rows = [("", "observed", "limit", "")]
    rows += [(figure.name, figure.observed, figure.limit, str(figure.verdict)) for figure in figures]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
