import math
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from team_kit import browser_page

from instep.records.results import CheckResult, Curve, Figure, Finding, GapMap, Result, Verdict
from instep.render.html import as_html
from instep.render.junit import as_junit
from instep.render.markdown import case_page, trends_page
from instep.render.notice import notice_of
from instep.render.plots import MAX_POINTS, _thinned

ODD = r"a|b <b>x</b> *y* [z](u) `c` $\oops{$ &amp; <!channel>"


@pytest.fixture
def result():
    failed = CheckResult(
        case=ODD,
        check="parity",
        verdict=Verdict.FAIL,
        summary=ODD,
        findings=[Finding(cause="parity", stage="metric", message=f"{ODD}\n{ODD}", hint=ODD)],
        figures=[Figure(ODD, "nan", "<= 1", Verdict.FAIL)],
        details=[ODD],
        log=f"in <module>\n```\n\x00{ODD}",
        curves=[Curve(ODD, side, [0, 1, 2], [1.0, math.inf, math.nan]) for side in ("candidate", ODD)],
        gaps=GapMap([ODD, "head.bias"], [[0.0, math.nan], [math.inf]]),
    )
    others = [
        CheckResult(case="b", check=each, verdict=each, summary="So.")
        for each in map(Verdict, ["pass", "inconclusive"])
    ]
    side = {"program": [ODD], "args": [], "ranks": 2}
    common = {"candidate": side, "reference": None, "remarks": [], "earlier_attempts": [], "last_run": None}
    cases = [
        common | {"name": ODD, "verdict": "fail", "reproduce": "instep run suite.yaml --case=a"},
        common | {"name": "b", "verdict": "inconclusive", "reproduce": ""},
    ]
    about = dict.fromkeys(["suite", "started", "devices", "run", "host", "suite_file", "commit", "folder"], ODD)
    about |= {"attempt": 1, "remarks": [], "uncommitted_changes": False, "versions": {}, "cases": cases}
    return Result(checks=[failed, *others], about=about)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts, self.addresses = [], [], []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.addresses += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data.strip())


def test_markdown_shows_users_text_as_text_with_its_table_and_plots(result):
    page = Page(MarkdownIt("commonmark").enable("table").render(case_page(ODD, result.checks[:1])))
    assert not {"b", "a"} & set(page.tags)
    assert (page.tags.count("td"), page.tags.count("img"), page.tags.count("pre")) == (4, 3, 1)
    assert page.texts.count(ODD) == 5


def test_the_report_starts_with_the_verdict_and_needs_nothing_else(result):
    page = Page(as_html(result))
    assert "b" not in page.tags and page.tags.count("img") == 3
    assert all(address.startswith(("data:image/png", "#")) for address in page.addresses)
    order = ["FAIL", "New since the last run", "instep run suite.yaml --case=a", "Trends"]
    assert sorted(order, key=page.texts.index) == order


def test_trends_are_plotted_in_their_artifact_and_in_the_report(result):
    curve = Curve("throughput", "each run", [0, 1, 2], [5.0, 5.0, 4.0], "run", {2: "abc1234"})
    trends = [CheckResult(case="a", check="trend", verdict=Verdict.PASS, summary="1 change.", curves=[curve])]
    assert trends_page(trends).count("data:image/png") == 1
    assert Page(as_html(result, trends)).tags.count("img") == 4


def test_junit_counts_an_undecided_check_as_an_error(result, tmp_path):
    root = ElementTree.fromstring(as_junit(result, tmp_path))
    assert [root.get(name) for name in ("tests", "failures", "errors", "skipped")] == ["3", "1", "1", "0"]
    assert root.find("testsuite/testcase/failure").get("message") == f"Metric: {ODD} (parity)."


def test_a_notice_can_call_nobody(result):
    assert "<!channel>" not in notice_of(result).body


def test_a_long_curve_is_thinned_without_losing_its_spike():
    steps, values = _thinned(list(range(100_000)), [9.0 if step == 54_321 else 1.0 for step in range(100_000)])
    assert len(steps) <= MAX_POINTS and steps[values.index(9.0)] == 54_321


@pytest.mark.slow
def test_on_a_phone_verdicts_stay_on_the_screen_plots_stay_large_and_a_link_opens_its_case(result, tmp_path):
    from playwright.sync_api import expect

    name = "language_model" * 8
    result.checks[1:] = [replace(result.checks[0], case=name, verdict=Verdict.PASS)]
    result.about["cases"][1] |= {"name": name, "verdict": "pass"}
    (tmp_path / "report.html").write_text(as_html(result))
    with browser_page(("file:", "data:"), viewport={"width": 390, "height": 800}) as page:
        page.goto((tmp_path / "report.html").as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        cells = page.locator(".verdicts").first.locator("td").all()
        assert len(cells) == 8 and all((box := cell.bounding_box())["x"] + box["width"] <= 390 for cell in cells)
        assert page.locator("img").first.bounding_box()["width"] >= 600
        section = page.locator("details").nth(1)
        expect(section).not_to_have_attribute("open", "")
        page.get_by_role("link", name=name).click()
        expect(section).to_have_attribute("open", "")
