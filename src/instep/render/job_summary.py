"""A result as the Markdown of a GitHub job summary. It has no plots, as GitHub shows no embedded image."""

from dataclasses import replace

from instep.records.results import CheckResult, Result, Verdict
from instep.render import markdown
from instep.render.words import gist, label, news, tally, title

MAX_ROWS = 100
MAX_LOG = 10_000  # characters, from its end
_CUT = "*Parts are missing here, as a job summary holds 1 MiB. The step's log has them.*"
_GRAVEST_FIRST = [Verdict.FAIL, Verdict.ERROR, Verdict.INCONCLUSIVE, Verdict.PASS]


def job_summary(result: Result, room: int) -> str:
    """At most `room` bytes, in whole parts of which the gravest come first. Empty if not even the verdict fits."""
    parts = _of_suite(result) if "suite" in result.about else _of_lone_check(result.checks[0])
    room -= len(_CUT) + 4
    kept: list[str] = []
    for part in parts:
        if (size := len(part.encode()) + 2) <= room:
            kept.append(part)
            room -= size
        elif not kept:
            return ""
    ending = [_CUT] if len(kept) < len(parts) else []
    return "\n\n".join(["", *kept, *ending]) + "\n"  # the step may have left a line open


def _of_lone_check(check: CheckResult) -> list[str]:
    heading, _, body = _section(f"instep check {check.case}: {label(check)}", check).partition("\n\n")
    return [heading, body]


def _of_suite(result: Result) -> list[str]:
    about = result.about
    checks = sorted(result.checks, key=lambda check: _GRAVEST_FIRST.index(check.verdict))
    rows = [(each.case, each.check, label(each), _time(each), gist(each)[:300]) for each in checks[:MAX_ROWS]]
    remarks = [*about["remarks"], *(f"{case['name']}: {one}" for case in about["cases"] for one in case["remarks"])]
    remarks += news(result) if any(case["last_run"] for case in about["cases"]) else []
    return [
        f"# instep run {markdown.text(about['suite'])}: {result.verdict.upper()}",
        markdown.text(f"{tally(result)}." + (f" Ran on {about['devices']}." if about["devices"] else "")),
        markdown.table(("Case", "Check", "Verdict", "Time", "Summary"), rows),
        *([f"And {len(checks) - MAX_ROWS} more, none of them graver."] if len(checks) > MAX_ROWS else []),
        *map(markdown.text, remarks[:MAX_ROWS]),
        *(
            _section(f"{title(check)}: {label(check)}", check)
            for check in checks
            if check.verdict != Verdict.PASS or check.findings
        ),
    ]


def _section(heading: str, check: CheckResult) -> str:
    return markdown.section_without_plots(heading, replace(check, log=check.log[-MAX_LOG:]))


def _time(check: CheckResult) -> str:
    return "" if check.seconds is None else f"{check.seconds:.1f} s"
