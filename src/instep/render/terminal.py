"""A result as text for the terminal."""

import os
import sys

from instep.render.words import describe, in_order, printable, tally, title
from instep.results import CheckResult, Figure, Result, Verdict

_COLOURS = {Verdict.PASS: 32, Verdict.FAIL: 31, Verdict.INCONCLUSIVE: 33, Verdict.ERROR: 35}


def show(result: Result) -> None:
    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    encoding = sys.stdout.encoding or "utf-8"
    print(as_text(result, colour=colour).encode(encoding, "backslashreplace").decode(encoding), flush=True)


def as_text(result: Result, *, colour: bool = False) -> str:
    """A lone check stands by itself. Several, or those of a suite, are named and followed by their joint verdict."""
    if len(result.checks) == 1 and "suite" not in result.about:
        return _block(result.checks[0], result.checks[0].summary, colour)
    blocks = [_block(check, f"{title(check)}: {check.summary}", colour) for check in result.checks]
    return "\n\n".join([*blocks, f"{_label(result.verdict, colour)}  {tally(result)}"])


def explain(check: CheckResult) -> list[str]:
    """The lines below a check's verdict."""
    lines = []
    for finding in in_order(check.findings):
        headline, *rest = describe(finding)
        lines += [headline, *(f"  {line}" for line in rest)]
    lines += _table(check.figures)
    lines += check.details
    lines += [f"  | {line}".rstrip() for line in check.log.rstrip().splitlines()]
    return [printable(line) for line in lines]


def _block(check: CheckResult, heading: str, colour: bool) -> str:
    return "\n".join([f"{_label(check.verdict, colour)}  {printable(heading)}", *explain(check)])


def _label(verdict: Verdict, colour: bool) -> str:
    return f"\x1b[1;{_COLOURS[verdict]}m{verdict.upper()}\x1b[0m" if colour else verdict.upper()


def _table(figures: list[Figure]) -> list[str]:
    if not figures:
        return []
    rows = [("", "observed", "limit", "")]
    rows += [(figure.name, figure.observed, figure.limit, str(figure.verdict)) for figure in figures]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
