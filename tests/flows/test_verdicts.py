import pytest

from instep.cases.verdicts import apply_expected_failure, explain_parity
from instep.records.results import CheckResult, Finding, Verdict
from instep.render.words import label
from instep.suite.models import ExpectedFailure


def check(verdict, *causes, name="steps"):
    findings = [Finding(cause=cause, stage="metric", message="It differs.") for cause in causes]
    return CheckResult(check=name, verdict=Verdict(verdict), summary="", findings=findings)


@pytest.mark.parametrize(
    ("checks", "causes", "labels"),
    [
        ([check("fail", "a"), check("pass")], (), ["XFAIL", "PASS"]),
        ([check("pass"), check("pass")], (), ["XPASS", "PASS"]),
        ([check("fail", "a"), check("error"), check("inconclusive")], (), ["XFAIL", "ERROR", "INCONCLUSIVE"]),
        ([check("pass"), check("error")], (), ["PASS", "ERROR"]),
        ([check("fail", "a"), check("fail", "a", "b"), check("fail")], ("a",), ["XFAIL", "FAIL", "FAIL"]),
    ],
)
def test_an_expected_failure_excuses_only_the_faults_that_it_foresees(checks, causes, labels):
    apply_expected_failure(checks, ExpectedFailure(reason="Known upstream.", causes=causes))
    assert [label(each) for each in checks] == labels
    for each in checks:
        if label(each).startswith("X"):
            assert each.verdict == "pass" and "Known upstream." in each.findings[-1].message
            assert {finding.severity for finding in each.findings} == {"note"}


@pytest.mark.parametrize(
    ("steps", "cause", "explained"),
    [
        ("pass", "parity", True),
        ("fail", "parity", False),
        ("inconclusive", "parity", False),
        ("pass", "not-finite", False),
    ],
)
def test_rounding_is_named_only_where_the_steps_agree_and_it_could_be_the_reason(steps, cause, explained):
    parity = check("fail", cause, name="parity")
    explain_parity([check(steps), parity])
    assert parity.verdict == "fail"
    assert ("amplified rounding is the likely reason" in parity.findings[-1].message) == explained
