"""The result of a suite, or of a lone check, as one page that needs no other file and no network."""

from collections.abc import Sequence
from pathlib import Path

import jinja2

from instep.records.results import CheckResult, Result
from instep.render import changes, words
from instep.render.plots import plots_of

_TEMPLATE = Path(__file__).with_name("report.html.jinja")


def as_html(result: Result, trends: Sequence[CheckResult] = ()) -> str:
    pages = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: words.printable(value) if type(value) is str else value,
    )
    cases = [
        case | {"number": number, "checks": [check for check in result.checks if check.case == case["name"]]}
        for number, case in enumerate(result.about.get("cases", ()))
    ]
    cases.sort(key=lambda case: words.GRAVEST_FIRST.index(case["verdict"]))
    return pages.from_string(_TEMPLATE.read_text(encoding="utf-8")).render(
        result=result, about=result.about, cases=cases, trends=trends, words=words, changes=changes, plots_of=plots_of
    )
