"""The wording that the terminal, Markdown, HTML and JUnit reports share."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from instep.records.numbers import counted
from instep.records.results import CheckResult, Finding, Result, Verdict

# Escape sequences, other control characters and the marks that reverse text: all could rewrite what a reader sees.
_COLOUR = re.compile(r"\x1b\[[0-9;]*[mK]")
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")

# The causes of the notes that mark a case's expect_failure.
EXPECTED_FAILURE = "expected-failure"
UNEXPECTED_PASS = "unexpected-pass"


GRAVEST_FIRST = [Verdict.FAIL, Verdict.ERROR, Verdict.INCONCLUSIVE, Verdict.PASS]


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
        place.append(f"{finding.axis} {finding.step}")
    if finding.stage != "control" or not place:
        place.append(finding.stage)
    headline = f"{', '.join(place).capitalize()}: {_mid_sentence(first.rstrip('.'))} ({finding.cause})."
    lines = [f"{line.shown_as}  {line.text}".rstrip() for line in finding.lines]
    return [headline, *lines, *rest, *finding.hint.splitlines()]


def _mid_sentence(text: str) -> str:
    """Lowers the capital of a word that is known not to be a name."""
    first = text.partition(" ")[0]
    ordinary = "A All An At Each Every In It Its No On One Only Rank Ranks Some The There They This With"
    ordinary += " After From Of Once Several Shuffling"
    return text[0].lower() + text[1:] if first in ordinary.split() else text


def title(check: CheckResult) -> str:
    return f"{check.case}, {check.check}" if check.case else check.check


def gist(check: CheckResult) -> str:
    """One line for a table or a notice: the first fault if there is one."""
    faults = [finding for finding in in_order(check.findings) if finding.severity == "fault"]
    return describe(faults[0])[0] if faults else check.summary


def gravest_first(checks: Sequence[CheckResult]) -> list[CheckResult]:
    return sorted(checks, key=lambda check: (GRAVEST_FIRST.index(check.verdict), label(check) == "PASS"))


def trouble(check: CheckResult) -> str:
    """The case, the check and the cause, for a place that has room for one line."""
    return printable(f"{title(check)}: {gist(check)}")


def label(check: CheckResult) -> str:
    """The verdict in capitals, or pytest's words for a failure that was expected and for a pass that was not."""
    causes = {finding.cause for finding in check.findings}
    return "XFAIL" if EXPECTED_FAILURE in causes else "XPASS" if UNEXPECTED_PASS in causes else check.verdict.upper()


def tally(result: Result) -> str:
    """Such as "4 checks: 1 failed, 3 passed"."""
    counts = Counter(label(check) for check in result.checks)
    words = {
        "FAIL": "failed",
        "ERROR": "broke",
        "INCONCLUSIVE": "undecided",
        "XPASS": "passed though expected to fail",
        "XFAIL": "failed as expected",
        "PASS": "passed",
    }
    parts = ", ".join(f"{counts[name]} {word}" for name, word in words.items() if counts[name])
    total = len(result.checks)
    if left_out := sum(map(len, result.about.get("left_out", {}).values())):
        parts += f"; {left_out} more left out"
    if other_cases := result.about.get("cases_left_out"):
        parts += f"; {counted(len(other_cases), 'other case')} left out"
    return f"{total} check{'' if total == 1 else 's'}: {parts}" if total else "no check ran"


def left_out_remark(left_out: Mapping[str, Sequence[str]], most_cases: int = 5) -> str:
    """Such as "Left out of this run: parity of lm, convnet; speed of lm."."""
    parts = []
    for kind in dict.fromkeys(kind for kinds in left_out.values() for kind in kinds):
        cases = [case for case, kinds in left_out.items() if kind in kinds]
        parts.append(f"{kind} of {', '.join(cases) if len(cases) <= most_cases else f'{len(cases)} cases'}")
    return f"Left out of this run: {'; '.join(parts)}."


def other_cases_remark(names: Sequence[str], most: int = 5) -> str:
    more = f" and {len(names) - most} more" * (len(names) > most)
    return f"Cases that were not chosen for this run: {', '.join(names[:most])}{more}."


def news(result: Result) -> list[str]:
    """How a suite's cases differ from the last run that had them."""
    lines = []
    for case in result.about.get("cases", []):
        last = case["last_run"]
        checks = [check for check in result.checks if check.case == case["name"]]
        causes = {finding.cause for check in checks for finding in check.findings if finding.severity == "fault"}
        if last and last["verdict"] != case["verdict"]:
            lines.append(f"{case['name']}: {case['verdict']} now, {last['verdict']} in run {last['run']}.")
        elif last and (new := causes - set(last["causes"])):
            lines.append(f"{case['name']}: still {case['verdict']}, with a new cause: {', '.join(sorted(new))}.")
        elif not last and case["verdict"] != "pass":
            lines.append(f"{case['name']}: {case['verdict']} in its first run.")
        if any(label(check) == "XPASS" for check in checks):
            lines.append(f"{case['name']}: passes, though it is expected to fail.")
        changed = [each["changed_since"] for each in case["earlier_attempts"] if each["verdict"] != "pass"]
        if case["verdict"] == "pass" and changed:
            why = {True: ", after a change to its files", False: ", with the same code, so it may be flaky", None: ""}
            lines.append(f"{case['name']}: passed in attempt {case['attempt']}{why[changed[-1]]}.")
    return lines
