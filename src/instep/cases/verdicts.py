"""What a case's checks mean when read together, and in the light of what the case expects."""

from instep.records.results import CheckResult, Finding, Verdict
from instep.render.words import EXPECTED_FAILURE, UNEXPECTED_PASS
from instep.suite.models import ExpectedFailure

# What was to be compared isn't there. A misspelt name looks just the same, so no expectation covers these.
NOTHING_TO_COMPARE = frozenset({"missing-metric", "file-missing", "output-missing", "nothing-learned"})
# The training stopped before the comparison, which counts as expected only where the case names that cause.
BREAKDOWNS = frozenset({"ranks-diverge", "keras-crash", "restart-breaks"})
_COMPARED_NOTHING = NOTHING_TO_COMPARE | BREAKDOWNS


def is_news(watched: CheckResult, checks: list[CheckResult]) -> bool:
    """Whether the watch adds a fault. After a failed step check, it would only show that one's symptoms."""
    told = {finding.cause for check in checks for finding in check.findings}
    new = any(finding.severity == "fault" and finding.cause not in told for finding in watched.findings)
    return new and not any(check.check == "steps" and check.verdict == Verdict.FAIL for check in checks)


def explain_parity(checks: list[CheckResult]) -> None:
    """Curves that drift apart although every step agrees are what amplified rounding looks like."""
    by_name = {check.check: check for check in checks}
    steps, parity = by_name.get("steps"), by_name.get("parity")
    if not (steps and parity and steps.verdict == Verdict.PASS and parity.verdict == Verdict.FAIL):
        return
    if {finding.cause for finding in parity.findings if finding.severity == "fault"} - {"parity", "length"}:
        return  # rounding explains neither a NaN nor a metric that was never logged
    if noted := sorted({finding.cause for finding in steps.findings}):
        message = (
            f"The step check passed, but noted {', '.join(noted)}: that or amplified rounding is the likely reason."
        )
    else:
        message = "The step check passed, so amplified rounding is the likely reason why the curves part."
    hint = "Training amplifies differences in the last bit. Compare fewer steps (max_steps), or widen the tolerance."
    parity.findings.append(
        Finding(cause="amplified-rounding", stage="metric", severity="note", message=message, hint=hint)
    )


def apply_expected_failure(checks: list[CheckResult], expected: ExpectedFailure | None, *, whole: bool = True) -> None:
    """Lets the failures pass that the case expects. An error, or a check that could not decide, stays what it is.

    Unless the case ran `whole`, a pass is no surprise: the failure may lie in a check that was left out.
    """
    if expected is None:
        return
    if whole and all(check.verdict == Verdict.PASS for check in checks):
        message = f"This case is expected to fail, but it passes now.\nThe reason given: {expected.reason}"
        checks[0].summary = f"Passes now, though expected to fail. {checks[0].summary}"
        checks[0].findings.append(_note(UNEXPECTED_PASS, message, "Remove its expect_failure, so that it is guarded."))
    for check in checks:
        if check.verdict == Verdict.FAIL:
            _excuse(check, expected)


def _excuse(check: CheckResult, expected: ExpectedFailure) -> None:
    faults = [finding for finding in check.findings if finding.severity == "fault"]
    foreseen = [fault for fault in faults if _foresees(expected, fault.cause)]
    for fault in foreseen:
        fault.severity = "note"
    if unexcused := sorted({fault.cause for fault in faults if fault.severity == "fault"} & _COMPARED_NOTHING):
        nameable = ", ".join(cause for cause in unexcused if cause in BREAKDOWNS)
        message = f"expect_failure doesn't cover {', '.join(unexcused)}: nothing was compared there."
        hint = f"If that is the known fault, add `causes: [{nameable}]`." if nameable else ""
        check.findings.append(_note("failure-not-excused", message, hint))
    if not faults or len(foreseen) < len(faults):
        return
    if any(figure.verdict == Verdict.INCONCLUSIVE for figure in check.figures):
        check.verdict = Verdict.INCONCLUSIVE
        check.summary = f"Fails in part as expected, and could not decide the rest. {check.summary}"
        return
    check.verdict = Verdict.PASS
    check.summary = f"Fails as expected. {check.summary}"
    check.findings.append(_note(EXPECTED_FAILURE, f"The failure is expected: {expected.reason}"))


def _foresees(expected: ExpectedFailure, cause: str) -> bool:
    if expected.causes:
        return cause in expected.causes and cause not in NOTHING_TO_COMPARE
    return cause not in _COMPARED_NOTHING


def _note(cause: str, message: str, hint: str = "") -> Finding:
    return Finding(cause=cause, stage="control", severity="note", message=message, hint=hint)
