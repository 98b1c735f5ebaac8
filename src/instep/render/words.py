"""The wording that the terminal, Markdown, HTML and JUnit reports share."""

import re
from collections import Counter

from instep.results import CheckResult, Finding, Result, Verdict

# Escape sequences, other control characters and the marks that reverse text: all could rewrite what a reader sees.
_COLOUR = re.compile(r"\x1b\[[0-9;]*[mK]")
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """The text without colours, and with its other control characters spelled out."""
    text = _COLOUR.sub("", text).replace("\r\n", "\n")
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def in_order(findings: list[Finding]) -> list[Finding]:
    """Faults, the earliest first, and then notes."""
    return sorted(findings, key=lambda finding: (finding.severity != "fault", finding.step is None, finding.step or 0))


def describe(finding: Finding) -> list[str]:
    """A finding's headline, followed by the lines that explain it."""
    first, *rest = finding.message.splitlines() or [""]
    place = [] if finding.severity == "fault" else ["note"]
    if finding.step is not None:
        place.append(f"step {finding.step}")
    if finding.stage != "control" or not place:
        place.append(finding.stage)
    headline = f"{', '.join(place).capitalize()}: {_mid_sentence(first.rstrip('.'))} ({finding.cause})."
    return [headline, *rest, *finding.hint.splitlines()]


def _mid_sentence(text: str) -> str:
    """Lowers the capital of a word that is known not to be a name."""
    first = text.partition(" ")[0]
    ordinary = "A All An At Each Every In It Its No On One Only Rank Ranks Some The There They This With"
    return text[0].lower() + text[1:] if first in ordinary.split() else text


def title(check: CheckResult) -> str:
    return f"{check.case}, {check.check}" if check.case else check.check


def tally(result: Result) -> str:
    """Such as "4 checks: 1 failed, 3 passed"."""
    counts = Counter(check.verdict for check in result.checks)
    words = {Verdict.FAIL: "failed", Verdict.ERROR: "broke", Verdict.INCONCLUSIVE: "undecided", Verdict.PASS: "passed"}
    parts = ", ".join(f"{counts[verdict]} {word}" for verdict, word in words.items() if counts[verdict])
    total = len(result.checks)
    return f"{total} check{'' if total == 1 else 's'}: {parts}" if total else "no check ran"
