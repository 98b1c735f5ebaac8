"""What checks conclude, as data. `render` turns it into text."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import Any, Literal

FORMAT = 1

Severity = Literal["fault", "note"]
Stage = Literal["init", "data", "loss", "gradient", "lr", "update", "buffer", "metric", "control"]


class Verdict(StrEnum):
    PASS = "pass"
    FAIL = "fail"
    INCONCLUSIVE = "inconclusive"
    ERROR = "error"

    @property
    def exit_code(self) -> int:
        return {"pass": 0, "fail": 1, "inconclusive": 3, "error": 4}[self]


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    """The verdict of several checks together. No check at all is no pass."""
    order = [Verdict.PASS, Verdict.INCONCLUSIVE, Verdict.ERROR, Verdict.FAIL]
    return max(verdicts, key=order.index, default=Verdict.INCONCLUSIVE)


@dataclass(kw_only=True)
class Finding:
    """One root cause. A cause that leaves a check inconclusive is a note."""

    cause: str
    stage: Stage
    message: str
    hint: str = ""
    severity: Severity = "fault"
    step: int | None = None
    ranks: list[int] = field(default_factory=list)
    tensor: str | None = None
    metric: str | None = None
    observed: float | None = None
    limit: float | None = None


@dataclass
class Figure:
    """A measured figure beside its limit, both ready to print."""

    name: str
    observed: str
    limit: str
    verdict: Verdict


@dataclass
class Curve:
    """One line of a plot. Curves of one metric share a plot."""

    metric: str
    label: str
    steps: list[float]
    values: list[float]
    axis: str = "step"  # what `steps` counts
    marks: dict[int, str] = field(default_factory=dict)  # steps to point out, with a label each


@dataclass
class GapMap:
    """The gradient's gap as a multiple of its limit: `ratios[tensor][step]`, NaN where there was no gradient."""

    tensors: list[str]
    ratios: list[list[float]]


@dataclass(kw_only=True)
class CheckResult:
    case: str = ""
    check: str
    verdict: Verdict
    summary: str
    findings: list[Finding] = field(default_factory=list)
    figures: list[Figure] = field(default_factory=list)
    details: list[str] = field(default_factory=list)  # a sentence each: what was covered, which controls held
    unchecked: list[str] = field(default_factory=list)  # what a pass says nothing about; `details` has it as a line
    log: str = ""  # a traceback or the end of a log, shown verbatim
    curves: list[Curve] = field(default_factory=list)
    gaps: GapMap | None = None


@dataclass(kw_only=True)
class Result:
    """The outcome of `check`, `run` or `compare`."""

    checks: list[CheckResult]
    about: dict[str, Any] = field(default_factory=dict)  # further top-level fields: the run, devices, versions

    @property
    def verdict(self) -> Verdict:
        return worst(check.verdict for check in self.checks)

    def to_json(self) -> dict[str, Any]:
        """The result JSON, in which faults come before notes and a case's earliest fault comes first."""
        cases = {case: place for place, case in enumerate(dict.fromkeys(check.case for check in self.checks))}
        findings = [
            {"case": check.case, "check": check.check, **asdict(finding)}
            for check in self.checks
            for finding in check.findings
        ]
        findings.sort(
            key=lambda f: (f["severity"] != "fault", cases[f["case"]], math.inf if f["step"] is None else f["step"])
        )
        checks = [
            {
                "case": check.case,
                "check": check.check,
                "verdict": check.verdict,
                "summary": check.summary,
                "figures": [asdict(figure) for figure in check.figures],
                "details": check.details,
                "not_checked": check.unchecked,
                "log": check.log,
            }
            for check in self.checks
        ]
        document = {"format": FORMAT, "verdict": self.verdict, "checks": checks, "findings": findings, **self.about}
        return dict(_without_non_finite(document))


def _without_non_finite(value: Any) -> Any:
    """JSON has no NaN or infinity: they become null."""
    if isinstance(value, dict):
        return {key: _without_non_finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_non_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
