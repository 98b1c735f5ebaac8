import numpy as np
import pytest

from instep.cases.verdicts import apply_expected_failure, explain_parity
from instep.gates.accuracy import check_accuracy
from instep.gates.limits import AccuracyLimit
from instep.gates.outputs.conditions import check_all_ranks
from instep.gates.outputs.options import Condition
from instep.histories.tracks import Track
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


def gate(limits, metrics=("val_accuracy",)):
    steps = np.arange(3.0)
    tracks = {metric: Track(steps, np.full(3, 0.5), steps, (0.5,)) for metric in metrics}
    return check_accuracy({metric: AccuracyLimit(**limit) for metric, limit in limits.items()}, tracks, {})


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize(
    ("judge", "wanted"),
    [
        (lambda: gate({"val_accuracy": {"min": 0.9}}), "XFAIL"),
        (lambda: gate({"val_acuracy": {"min": 0.9}}), "FAIL"),
        (lambda: gate({"loss": {"max": 1}}, metrics=()), "FAIL"),
        (lambda: gate({"val_accuracy": {"min": 0.9}, "val_los": {"max": 1}}), "FAIL"),
        (lambda: gate({"a": {"min": 0.9}, "b": {"min": 0.1, "from_step": 9}}, metrics="ab"), "INCONCLUSIVE"),
        (lambda: check_all_ranks({"stoped": Condition(min=1)}, [], 2), "FAIL"),
        (lambda: check("fail", "file-missing", name="files"), "FAIL"),
        (lambda: check("fail", "output-missing", name="output"), "FAIL"),
        (lambda: check("fail"), "FAIL"),
    ],
)
def test_what_compared_nothing_is_never_an_expected_failure(judge, wanted, named):
    judged = judge()
    causes = [finding.cause for finding in judged.findings] if named else ()
    for finding in judged.findings:
        finding.message = finding.hint = ""
    apply_expected_failure([judged], ExpectedFailure(reason="Known upstream.", causes=causes))
    assert (label(judged), judged.verdict == "pass") == (wanted, wanted == "XFAIL")


@pytest.mark.parametrize("cause", ["ranks-diverge", "keras-crash", "restart-breaks"])
def test_a_breakdown_is_expected_only_by_name(cause):
    bare, named = check("fail", cause), check("fail", cause)
    apply_expected_failure([bare], ExpectedFailure(reason="Known upstream."))
    apply_expected_failure([named], ExpectedFailure(reason="Known upstream.", causes=[cause]))
    assert (label(bare), label(named)) == ("FAIL", "XFAIL")
    assert f"causes: [{cause}]" in bare.findings[-1].hint
