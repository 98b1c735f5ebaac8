"""Each metric over a suite's past runs, and what else changed in the run in which its level did."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
import pandas as pd

from instep.errors import InputError
from instep.histories.names import better_way, measures_machine
from instep.records.numbers import counted, percent, short
from instep.records.results import CheckResult, Curve, Finding, Verdict
from instep.records.store import RunFolder
from instep.runs.changes import SETTLED, Change, level_changes
from instep.runs.measured import Measured
from instep.runs.owners import Owner
from instep.runs.past import runs_of
from instep.runs.stored_files import read_result

LEAST_CHANGE = 0.05  # of a speed or a size
LEAST_RESULT_CHANGE = 0.005  # of a loss or an accuracy, which repeat far more closely
_SPEEDS = {"throughput": "throughput", "inference": "inference throughput", "memory": "peak memory"}


@dataclass(slots=True)
class Night:
    """One run of a case."""

    run: str
    commit: str = ""
    hardware: str = ""
    versions: dict[str, str] = field(default_factory=dict)


@dataclass
class Trend:
    case: str
    metric: str
    nights: list[Night] = field(default_factory=list)
    values: list[float] = field(default_factory=list)  # NaN where the run's was not finite

    @property
    def shown(self) -> tuple[str, float]:
        """Its title, and the unit in that."""
        return (f"{self.metric} (MiB)", 2**20) if self.metric == _SPEEDS["memory"] else (self.metric, 1)

    def changes(self, least: float | None = None) -> list[Change]:
        usual = LEAST_CHANGE if measures_machine(self.metric) else LEAST_RESULT_CHANGE
        return level_changes(np.array(self.values), usual if least is None else least)


def load_trends(suite: Owner, last: int | None = None, *, strict: bool = False) -> list[Trend]:
    """From the oldest run to the newest. A damaged file is passed over, or refused if `strict`."""
    trends: dict[str, dict[str, Trend]] = defaultdict(dict)
    runs = ((run, figures) for run in runs_of(suite, strict=strict) if (figures := _figures(run, strict)))
    for run, (commit, cases) in reversed(list(islice(runs, last))):
        for measured in cases:
            night = Night(run.id, commit, measured.hardware, measured.versions)
            speeds = {name: value for key, name in _SPEEDS.items() if (value := measured.speed.get(key))}
            own = trends[measured.case]
            for metric, value in (measured.finals | speeds).items():
                trend = own.get(metric) or own.setdefault(metric, Trend(measured.case, metric))
                trend.nights.append(night)
                trend.values.append(np.nan if value is None else value)
    return [trend for case in sorted(trends) for trend in trends[case].values()]


def _figures(run: RunFolder, strict: bool) -> tuple[str, list[Measured]] | None:
    """The run's commit, and what its cases measured. None if it left out checks and has nothing else.

    A case that ran in part doesn't count: without its accuracy check, say, it trains one seed in place of all.
    """
    commit, cases, left_out = "", [], {}
    damage = nullcontext() if strict else suppress(InputError)
    with damage:
        if result := read_result(run.result):
            commit = (result.commit or "")[:12] + " with edits" * result.uncommitted_changes
            left_out = result.left_out
    for path in run.measured_files():
        with damage:
            if (measured := Measured.read(path)) and measured.case not in left_out:
                cases.append(measured)
    return None if left_out and not cases else (commit, cases)


def trends_of_history(name: str, frame: pd.DataFrame) -> list[Trend]:
    """For a history that has a value per run, such as another tool's benchmark results."""
    trends = []
    for metric, rows in frame.groupby("metric", sort=False):
        commits = rows["commit"] if "commit" in rows else [""] * len(rows)
        nights = [Night(f"{step}", commit[:12]) for step, commit in zip(rows["step"], commits, strict=True)]
        trends.append(Trend(name, str(metric), nights, rows["value"].tolist()))
    return trends


def as_checks(trends: list[Trend], least: float | None = None) -> list[CheckResult]:
    """A result per case, for the reports to show. A change is a note: trends gate nothing."""
    by_case: dict[str, list[Trend]] = defaultdict(list)
    for trend in trends:
        by_case[trend.case].append(trend)
    return [_case_result(case, own, least) for case, own in by_case.items()]


def trend_checks(suite: Owner) -> list[CheckResult]:
    """The last year's trends of the cases that have run more than once."""
    return as_checks([trend for trend in load_trends(suite, last=366) if len(trend.values) > 1])


def _case_result(case: str, trends: list[Trend], least: float | None) -> CheckResult:
    findings, curves = [], []
    for trend in trends:
        changes = trend.changes(least)
        findings += [_finding(trend, change) for change in changes]
        marks = {
            change.place: trend.nights[change.place].commit[:7] or trend.nights[change.place].run for change in changes
        }
        title, unit = trend.shown
        values = [value / unit for value in trend.values]
        curves.append(Curve(title, "each run", list(range(len(values))), values, "run", marks))
    runs = max(len(trend.values) for trend in trends)
    summary = f"{counted(len(findings), 'change')} of level in {counted(runs, 'run')}."
    if runs < 2 * SETTLED:
        summary = f"{counted(runs, 'run')} so far; it takes {2 * SETTLED} to tell a change of level."
    curves.sort(key=lambda curve: not curve.marks)
    return CheckResult(
        case=case, check="trend", verdict=Verdict.PASS, summary=summary, findings=findings, curves=curves
    )


def _finding(trend: Trend, change: Change) -> Finding:
    night, way = trend.nights[change.place], better_way(trend.metric)
    judged = f", {'better' if (change.size > 0) == (way == 'higher') else 'worse'}" if way else ""
    title, unit = trend.shown
    message = (
        f"{title} went from {short(change.before / unit)} to {short(change.after / unit)} "
        f"({percent(change.size, '+')}{judged}) in run {night.run}."
    )
    differences = "; ".join(_differences(trend.nights[change.place - 1], night))
    unchanged = f"The commit ({night.commit}), the" if night.commit else "The"
    known = night.versions and f"{unchanged} hardware and the recorded packages were as in the run before."
    return Finding(
        cause="level-change",
        stage="metric",
        severity="note",
        step=change.place,
        axis="run",
        metric=trend.metric,
        observed=change.size,
        message=message,
        hint=f"Changed with it: {differences}." if differences else known or "",
    )


def _differences(before: Night, after: Night) -> Iterator[str]:
    old, new = ({"commit": one.commit, "hardware": one.hardware, **one.versions} for one in (before, after))
    for name in old | new:
        if old.get(name) != new.get(name):
            yield f"{name} {old.get(name) or 'none'} to {new.get(name) or 'none'}"
