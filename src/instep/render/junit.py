"""A result as JUnit XML: a test suite for each case, and a test for each of its checks."""

from itertools import groupby
from pathlib import Path
from xml.etree import ElementTree

from instep.records.results import CheckResult, Result, Verdict
from instep.render.places import place_of
from instep.render.terminal import explain
from instep.render.words import gist, in_order, label, printable

# An undecided check is an error and not a skip, as CI would count a skip as success.
_ELEMENTS = {"FAIL": "failure", "ERROR": "error", "INCONCLUSIVE": "error", "XFAIL": "skipped"}


def as_junit(result: Result, checkout: Path) -> bytes:
    """Its files' paths start at `checkout`."""
    name = printable(result.about.get("suite", "instep"))
    root = ElementTree.Element("testsuites", _counts(result.checks) | {"name": name} | _time(result.checks))
    for case, group in groupby(result.checks, key=lambda check: check.case):
        checks = list(group)
        suite = ElementTree.SubElement(root, "testsuite", _counts(checks) | _time(checks), name=printable(case))
        for check in checks:
            test = ElementTree.SubElement(suite, "testcase", classname=f"{name}.{printable(case)}", name=check.check)
            test.attrib |= _time([check]) | _place(check, checkout)
            kind = _ELEMENTS.get(label(check))
            outcome = {"message": printable(gist(check)), "type": label(check).lower()} if kind else {}
            text = "\n".join([printable(check.summary), *explain(check)])
            ElementTree.SubElement(test, kind or "system-out", outcome).text = text
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, encoding="utf-8", xml_declaration=True))


def _time(checks: list[CheckResult]) -> dict[str, str]:
    known = [check.seconds for check in checks if check.seconds is not None]
    return {"time": f"{sum(known):.3f}"} if known else {}


def _place(check: CheckResult, checkout: Path) -> dict[str, str]:
    """That of the fault in its message: another finding's line would mislead."""
    first = in_order(check.findings)[0] if check.findings and check.verdict != Verdict.PASS else None
    if not (place := place_of(check, first, checkout)):
        return {}
    return {"file": printable(place.file)} | ({"line": str(place.line)} if place.line else {})


def _counts(checks: list[CheckResult]) -> dict[str, str]:
    kinds = [_ELEMENTS.get(label(check)) for check in checks]
    counts = {"failures": kinds.count("failure"), "errors": kinds.count("error"), "skipped": kinds.count("skipped")}
    return {name: str(count) for name, count in {"tests": len(checks), **counts}.items()}
