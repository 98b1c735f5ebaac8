"""A result as the workflow commands with which GitHub Actions marks lines of a pull request."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from instep.records.results import CheckResult, Result, Verdict
from instep.render.places import Place, place_of
from instep.render.words import describe, in_order, label, printable, title

# The runner keeps no more of a step's annotations of one level, and no more of a message.
MAX_OF_A_LEVEL = 10
MAX_CHARACTERS = 4096

_IN_MESSAGE = str.maketrans({"%": "%25", "\n": "%0A"})
_IN_PROPERTY = _IN_MESSAGE | str.maketrans({":": "%3A", ",": "%2C"})


@dataclass(frozen=True)
class _Annotation:
    level: str
    check: CheckResult
    cause: str
    lines: list[str]
    place: Place | None


def annotations(result: Result, workspace: Path) -> list[str]:
    """One cause in one place is told once, or a matrix's cases would crowd out all others."""
    alike: dict[object, list[_Annotation]] = defaultdict(list)
    for check in sorted(result.checks, key=lambda check: check.verdict != Verdict.FAIL):
        for each in _of_check(check, workspace):
            located = each.place and each.place.line
            alike[each.level, each.cause, each.place, None if located else tuple(each.lines)].append(each)
    commands = []
    for level in ("error", "notice"):
        commands += [_command(*group) for group in alike.values() if group[0].level == level][:MAX_OF_A_LEVEL]
    return commands


def _of_check(check: CheckResult, workspace: Path) -> Iterator[_Annotation]:
    if label(check) == "XFAIL":  # known, and no news on each pull request
        return
    findings = in_order(check.findings)
    if check.verdict != Verdict.PASS and all(finding.severity != "fault" for finding in findings):
        # It fails the job without a fault, so its notes are the reason.
        lines = [check.summary, *(line for finding in findings for line in describe(finding))]
        place = place_of(check, next(iter(findings), None), workspace)
        yield _Annotation("error", check, check.verdict, [*lines, *check.log.rstrip().splitlines()[-20:]], place)
        return
    for finding in findings:
        level = "error" if finding.severity == "fault" else "notice"
        yield _Annotation(level, check, finding.cause, describe(finding), place_of(check, finding, workspace))


def _command(first: _Annotation, *others: _Annotation) -> str:
    properties = {"file": first.place.file, "line": first.place.line} if first.place else {}
    properties["title"] = f"instep: {title(first.check)} ({first.cause})"[:255]
    also = "; ".join(dict.fromkeys(title(other.check) for other in others if other.check is not first.check))
    message = printable("\n".join([*first.lines, *([f"Also in: {also}."] if also else [])]))[:MAX_CHARACTERS]
    message = message.replace("##[", "## [")  # the runner copies it into the log, where that is markup
    listed = (f"{name}={printable(str(value)).translate(_IN_PROPERTY)}" for name, value in properties.items() if value)
    return f"::{first.level} {','.join(listed)}::{message.translate(_IN_MESSAGE)}"
