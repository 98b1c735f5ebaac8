"""One history against another, as `instep compare` judges them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from instep.errors import InputError
from instep.gates import curves
from instep.gates.limits import Better, Tolerance
from instep.gates.scorecard import Scorecard
from instep.histories import nvidia
from instep.histories.frame import UNNAMED, listed, suggest
from instep.histories.names import better_way, contradiction, is_setting, measures_machine
from instep.histories.phases import in_every_phase
from instep.histories.tracks import Counterpart, Tracks, tracks_of
from instep.histories.training import LOSS
from instep.records.numbers import counted, percent, short
from instep.records.results import CheckResult

DEFAULT_MARGIN = 0.1
_SIDE = "measured run"


@dataclass(frozen=True, kw_only=True)
class Question:
    metrics: Sequence[str] = ()
    tolerance: Tolerance = Tolerance()  # noqa: RUF009 (frozen); also holds the window
    margin: float | None = None
    better: Better | None = None

    @property
    def has_tolerance(self) -> bool:
        return self.tolerance.atol is not None or self.tolerance.rtol is not None


def compare(measured: pd.DataFrame, baseline: pd.DataFrame, question: Question) -> CheckResult:
    """Each frame holds one run. Raises InputError for a question that these two can't answer."""
    ours, theirs = nvidia.cells_of(measured), nvidia.cells_of(baseline)
    if bool(ours) != bool(theirs):
        table, history = (measured, baseline) if ours else (baseline, measured)
        raise InputError(
            f"{table.attrs['path']} is a throughput table, and {history.attrs['path']} a history over steps. "
            "They can't be compared; `instep baseline export` writes a run's throughput as a table."
        )
    card = Scorecard("speed" if ours else "parity" if question.margin is None else "accuracy")
    if ours:
        _compare_cells(card, ours, theirs, question)
    else:
        _compare_curves(card, tracks_of([measured]), tracks_of([baseline]), question)
    for side, frame in (("Measured", measured), ("Baseline", baseline)):
        card.details += [f"{side}: {note}" for note in frame.attrs["notes"]]
    return card.result()


def _compare_curves(card: Scorecard, ours: Tracks, theirs: Tracks, question: Question) -> None:
    ours, theirs = _named(ours, theirs, question), _named(theirs, ours, question)
    other = Counterpart("baseline", theirs, ours)
    metrics = _chosen(card, list(dict.fromkeys([*ours, *theirs])), question)
    for metric in metrics:
        better = None
        if question.margin is not None and metric in ours and metric in theirs:
            better = _direction(metric, theirs[metric].values, question, only=len(metrics) == 1)
        if not (pairs := curves.pair(card, metric, other, question.tolerance, _SIDE, exact=question.margin is None)):
            continue
        if question.margin is None or better is None:
            curves.within_tolerance(card, pairs, *question.tolerance.bounds)
            continue
        if measures_machine(metric) and len(pairs.steps) > 1:  # one slow step, the first above all, means nothing
            ours_median, their_median = (np.median(values, keepdims=True) for values in (pairs.ours, pairs.theirs))
            pairs = replace(pairs, steps=pairs.steps[-1:], ours=ours_median, theirs=their_median)
            card.details.append(f"{metric} is a timing or a size, so the medians over its steps are compared.")
        curves.within_margin(card, pairs, question.margin, better)


def _named(tracks: Tracks, others: Tracks, question: Question) -> Tracks:
    """A file that names no metric holds the one that is asked for, or the other file's only one, or its loss."""
    if list(tracks) != [UNNAMED]:
        return tracks
    for names in (question.metrics, list(others), [LOSS] * (LOSS in others)):
        if len(names) == 1:
            return {names[0]: tracks[UNNAMED]}
    raise InputError(f"One file doesn't name its metric. Say with --metric which of these it is: {listed(others)}.")


def _chosen(card: Scorecard, known: list[str], question: Question) -> list[str]:
    asked = in_every_phase(question.metrics, known)
    if unknown := [metric for metric in asked if metric not in known]:
        raise InputError(f"Neither file has the metric {unknown[0]}. {suggest(unknown[0], known, 'They have')}")
    if asked:
        return asked
    aside = measures_machine if question.margin is None else is_setting
    if not (kept := [metric for metric in known if not aside(metric)]):
        return known
    if left_out := [metric for metric in known if aside(metric)]:
        kind = "Timings and memory" if aside is measures_machine else "Settings"
        card.details.append(f"{kind} are left out unless named with --metric: {listed(left_out)}.")
    return kept


def _direction(metric: str, values: Sequence[float] | np.ndarray, question: Question, *, only: bool) -> Better:
    """--better holds for the metrics that are named. Among all metrics, it holds for those that need it."""
    doubt = contradiction(metric, values)
    by_name = None if doubt else better_way(metric)
    if better := (question.better or by_name) if only or question.metrics else (by_name or question.better):
        return better
    reason = f": in the baseline {doubt}" if doubt else ""
    choose = "" if only or question.metrics else ", or choose metrics with --metric"
    raise InputError(
        f"It is unclear which way {metric} is better{reason}. Give --better higher or --better lower{choose}."
    )


def _compare_cells(
    card: Scorecard, ours: dict[nvidia.Cell, float], theirs: dict[nvidia.Cell, float], question: Question
) -> None:
    if question.tolerance.windowed:
        raise InputError("A throughput table has no steps. Leave out --from-step and --from-epoch.")
    metrics = _chosen(card, list(dict.fromkeys(cell.metric for cell in [*ours, *theirs])), question)
    for metric in metrics:
        if not (cells := [cell for cell in ours if cell.metric == metric]):
            message = f"The baseline has {metric}, but no cell of it was measured."
            card.failed(metric, "not measured", "measured", "missing-metric", message, metric=metric)
        for cell in cells:
            if cell not in theirs:
                message = f"The baseline lacks the cell {cell}."
                card.undecided(
                    str(cell), short(ours[cell]), "not in the baseline", "no-baseline", message, metric=metric
                )
            else:
                _compare_cell(card, cell, ours[cell], theirs[cell], question, only=len(metrics) == 1)
    if unmeasured := [
        f"{cell.gpus}x{cell.batch_size}" for cell in theirs if cell not in ours and cell.metric in metrics
    ]:
        count = counted(len(unmeasured), "cell")
        card.details.append(f"Not measured: {count} of the baseline (GPUs x batch size): {listed(unmeasured)}.")


def _compare_cell(
    card: Scorecard, cell: nvidia.Cell, ours: float, theirs: float, question: Question, only: bool
) -> None:
    name = str(cell)
    if not (math.isfinite(ours) and math.isfinite(theirs)):
        message = f"The cell {name} is {ours:g}, and {theirs:g} in the baseline."
        card.failed(name, short(ours), "finite", "not-finite", message, metric=cell.metric)
        return
    if theirs <= 0:
        message = f"The baseline has {theirs:g} for {name}, which anything would beat."
        card.undecided(name, short(ours), "none", "no-baseline", message, metric=cell.metric)
        return
    change = ours / theirs - 1
    if question.has_tolerance:
        atol, rtol = question.tolerance.bounds
        worse, margin = abs(change), atol / theirs + rtol
        limit = f"within {short(margin * theirs)} of {short(theirs)}"
    else:
        margin = DEFAULT_MARGIN if question.margin is None else question.margin
        way = -1 if _direction(cell.metric, [], question, only=only) == "higher" else 1
        worse = way * change
        bound = f"{'at least' if way < 0 else 'at most'} {short(theirs * (1 + way * margin))}"
        limit = f"{bound} ({percent(way * margin, '+')} from {short(theirs)})"
    observed = f"{short(ours)} ({percent(change, '+')})"
    if worse <= margin + curves.SLACK:
        card.passed(name, observed, limit)
        curves.suggest_accepting(card, name, "baseline", worse, margin)
    else:
        message = f"{name}: {observed}, but should be {limit}."
        card.failed(name, observed, limit, "speed", message, metric=cell.metric, observed=worse, limit=margin)
