"""The message that a run sends when it fails or recovers."""

from dataclasses import dataclass

from instep.records.results import Result, Verdict
from instep.render import changes
from instep.render.words import gist, gravest_first, news, printable, tally, title

MAX_CHECKS = 10
MAX_REGRESSIONS = 2  # chat services cut a long message
MAX_LISTED = 5


@dataclass(frozen=True)
class Notice:
    subject: str
    lines: list[str]

    @property
    def body(self) -> str:
        # Chat services read `<!channel>`, `<url|words>` and `@everyone` as commands.
        text = printable("\n".join([self.subject, *self.lines]))
        return text.replace("<", "\N{SINGLE LEFT-POINTING ANGLE QUOTATION MARK}").replace("@", "@\N{WORD JOINER}")


def notice_of(result: Result, link: str | None = None, *, follows_a_crash: bool = False) -> Notice | None:
    """None for a pass that follows a pass. `link` leads to the run in Prefect's UI."""
    about = result.about
    before = [each for case in about["cases"] for each in (case["last_run"], *case["earlier_attempts"][-1:]) if each]
    if (
        result.verdict == Verdict.PASS
        and not follows_a_crash
        and all(each["verdict"] == Verdict.PASS for each in before)
    ):
        return None
    troubled = [check for check in gravest_first(result.checks) if check.verdict != Verdict.PASS]
    lines = [f"{title(check)}: {check.verdict}. {gist(check)}"[:300] for check in troubled[:MAX_CHECKS]]
    if len(troubled) > MAX_CHECKS:
        lines.append(f"... and {len(troubled) - MAX_CHECKS} more.")
    lines += ["The run before this one ended without a verdict."] * follows_a_crash
    lines += news(result)[:MAX_CHECKS]
    for case, since in [(check.case, check.changes) for check in troubled if check.changes][:MAX_REGRESSIONS]:
        heading, *rest = changes.as_lines(since, MAX_LISTED)
        lines += [f"{case}: {heading}", *rest]
    if "report" in about:
        lines.append("Report: " + about.get("report_url", f"{about['report']} on {about['host']}"))
    word = "RECOVERED" if result.verdict == Verdict.PASS else result.verdict.upper()
    return Notice(f"instep {about['suite']}: {word} ({tally(result)})", [*lines, link] if link else lines)
