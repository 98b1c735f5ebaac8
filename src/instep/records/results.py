"""What checks conclude, as data. `render` turns it into text."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import Any, Literal

from instep.records.changes import Changes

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


@dataclass
class SourceLine:
    file: str  # absolute
    line: int
    shown_as: str  # such as "model.py:88": from the script's folder, or from the library's package
    text: str


@dataclass(kw_only=True)
class Finding:
    """One root cause. A cause that leaves a check inconclusive is a note."""

    cause: str
    stage: Stage
    message: str
    hint: str = ""
    severity: Severity = "fault"
    step: int | None = None
    axis: str = "step"  # what `step` counts: a log may have epochs alone
    ranks: list[int] = field(default_factory=list)
    tensor: str | None = None
    metric: str | None = None
    observed: float | None = None
    limit: float | None = None
    mesh: dict[str, dict[str, int]] = field(default_factory=dict)  # for each of `ranks`, where a model is split
    module: str | None = None  # the innermost one whose own code is at fault
    source: str | None = None  # as the first of `lines` is shown
    lines: list[SourceLine] = field(default_factory=list)  # the user's, then a library's if the place lies there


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

    def worst(self) -> dict[str, float]:
        """Each tensor's, over the steps."""
        measured = ([ratio for ratio in row if not math.isnan(ratio)] for row in self.ratios)
        return {tensor: max(row, default=math.nan) for tensor, row in zip(self.tensors, measured, strict=True)}


@dataclass(kw_only=True)
class CheckResult:
    case: str = ""
    check: str
    verdict: Verdict
    summary: str
    seconds: float | None = None  # that it took, its trainings included
    script: str | None = None  # absolute: where CI points if no finding has a line
    findings: list[Finding] = field(default_factory=list)
    figures: list[Figure] = field(default_factory=list)
    details: list[str] = field(default_factory=list)  # a sentence each: what was covered, which controls held
    unchecked: list[str] = field(default_factory=list)  # what a pass says nothing about; `details` has it as a line
    log: str = ""  # a traceback or the end of a log, shown verbatim
    curves: list[Curve] = field(default_factory=list)
    gaps: GapMap | None = None
    changes: Changes | None = None  # since the last good run, on the first of a case's checks that has regressed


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
                "seconds": check.seconds and round(check.seconds, 3),
                "figures": [asdict(figure) for figure in check.figures],
                "details": check.details,
                "not_checked": check.unchecked,
                "gaps": check.gaps.worst() if check.gaps else {},
                "log": check.log,
                "changes": check.changes and asdict(check.changes),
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
