"""Gathers a check's figures and findings, and adds them up to its verdict."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from instep.histories.frame import suggest
from instep.histories.tracks import Track, Tracks
from instep.records.numbers import step_number
from instep.records.results import CheckResult, Curve, Figure, Finding, Verdict, worst

ACCEPT = "If this run is as it should be, make it the baseline with `instep baseline accept`."
PLOTTED_POINTS = 1000


def _add_once(entries: list[Any], entry: Any) -> None:
    """A flaw of the candidate's own shows against each of its counterparts."""
    if entry not in entries:
        entries.append(entry)


@dataclass
class Scorecard:
    check: str
    figures: list[Figure] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    details: list[str] = field(default_factory=list)
    curves: dict[tuple[str, str], Curve] = field(default_factory=dict)

    def passed(self, name: str, observed: str, limit: str) -> None:
        self.figures.append(Figure(name, observed, limit, Verdict.PASS))

    def failed(self, name: str, observed: str, limit: str, /, cause: str, message: str, **about: Any) -> None:
        _add_once(self.figures, Figure(name, observed, limit, Verdict.FAIL))
        _add_once(self.findings, Finding(cause=cause, stage="metric", message=message, **about))

    def undecided(self, name: str, observed: str, limit: str, /, cause: str, message: str, **about: Any) -> None:
        _add_once(self.figures, Figure(name, observed, limit, Verdict.INCONCLUSIVE))
        self.note(cause, message, **about)

    def note(self, cause: str, message: str, **about: Any) -> None:
        if all(finding.message != message for finding in self.findings):
            self.findings.append(Finding(cause=cause, stage="metric", severity="note", message=message, **about))

    def take(self, other: "Scorecard") -> None:
        self.figures += other.figures
        self.findings += [finding for finding in other.findings if finding not in self.findings]
        self.details += other.details
        self.curves |= other.curves

    def plot(self, metric: str, label: str, track: Track) -> None:
        shown = track.thinned(PLOTTED_POINTS)
        self.curves[metric, label] = Curve(metric, label, shown.steps.tolist(), shown.values.tolist(), track.axis)

    def sound(self, metric: str, tracks: Tracks, side: str) -> Track | None:
        """The metric's track, or None once the fault is entered that it is missing or not finite."""
        if metric not in tracks:
            message = f"The {side} never logged {metric}."
            hint = suggest(metric, list(tracks))
            self.failed(metric, "never logged", "logged", "missing-metric", message, metric=metric, hint=hint)
            return None
        track = tracks[metric]
        self.plot(metric, side, track)
        bad = np.flatnonzero(~np.isfinite(track.values))
        if not len(bad):
            return track
        step, value = track.steps[bad[0]], "NaN" if np.isnan(track.values[bad[0]]) else "infinite"
        message = f"The {side}'s {metric} is {value}; {len(bad)} of its {len(track)} values are not finite."
        observed = f"{value} at {track.axis} {step_number(step)}"
        self.failed(metric, observed, "finite", "not-finite", message, metric=metric, step=int(step), axis=track.axis)
        return None

    def result(self) -> CheckResult:
        verdict = worst(figure.verdict for figure in self.figures)
        names = list(dict.fromkeys(figure.name for figure in self.figures if figure.verdict == verdict))
        shown = "; ".join(names[:3]) + (f"; and {len(names) - 3} more" if len(names) > 3 else "")
        opening = {Verdict.PASS: "Within limits", Verdict.FAIL: "Out of limits"}.get(verdict, "Could not decide")
        return CheckResult(
            check=self.check,
            verdict=verdict,
            summary=f"{opening}: {shown}." if names else "There was nothing to compare.",
            findings=self.findings,
            figures=self.figures,
            details=list(dict.fromkeys(self.details)),
            curves=list(self.curves.values()),
        )
