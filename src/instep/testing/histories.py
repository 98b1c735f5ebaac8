"""Two histories' parity as an assertion."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
from pydantic import ValidationError

from instep.errors import InputError
from instep.gates.limits import ALL, Tolerance
from instep.gates.parity import check_parity
from instep.histories.frame import COLUMNS, UNNAMED, Unreadable, one_run
from instep.histories.phases import in_every_phase
from instep.histories.read import read_history
from instep.histories.records import from_records
from instep.histories.tracks import Counterpart, Tracks, tracks_of
from instep.records.results import Result, Verdict
from instep.render.terminal import as_text


def assert_histories_close(
    actual: Any,
    expected: Any,
    *,
    metrics: str | Sequence[str] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    from_step: int | None = None,
) -> None:
    """Raises AssertionError unless `|actual - expected| <= atol + rtol * |expected|` at every step.

    A history is a file or folder of any known format, a frame, Keras' History, a dict of lists, a list of dicts, or a
    list of numbers. NaN, a missing metric and different lengths all fail. With neither tolerance given, atol is 1e-6
    and rtol 1e-4; with one, the other is 0.
    """
    __tracebackhide__ = True
    try:
        tolerance = Tolerance(rtol=rtol, atol=atol, from_step=from_step)
    except ValidationError as error:
        raise InputError(f"{error.errors()[0]['loc'][0]}: {error.errors()[0]['msg']}.") from None
    ours, theirs = _tracks(actual, "actual"), _tracks(expected, "expected")
    names = [metrics] if isinstance(metrics, str) else [ALL] if metrics is None else list(metrics)
    if metrics is None and list(ours) == list(theirs) == [UNNAMED]:
        names = [UNNAMED]
    names = in_every_phase(names, [*ours, *theirs])
    check = check_parity(dict.fromkeys(names, tolerance), {"reference": Counterpart("reference", theirs, ours)})
    if check.verdict != Verdict.PASS:
        raise AssertionError(f"The histories are not close.\n{as_text(Result(checks=[check]))}")


def _tracks(history: Any, side: str) -> Tracks:
    history = getattr(history, "history", history)
    if isinstance(history, str | os.PathLike):
        history = read_history(history)
    if not (isinstance(history, pd.DataFrame) and set(COLUMNS[:3]) <= set(history)):
        try:
            history = from_records(_records(history), "a collection", [])
        except (Unreadable, TypeError, ValueError) as error:
            raise InputError(f"Can't take `{side}` for a history: {error}.") from None
    frame = history.reindex(columns=COLUMNS)
    return tracks_of([one_run(frame, how="a filter on the column `run`") if frame["run"].notna().any() else frame])


def _records(history: Any) -> list[dict[str, Any]]:
    if isinstance(history, pd.DataFrame):
        history = history.to_dict("list")
    if isinstance(history, Mapping):
        columns = {str(name): list(values) for name, values in history.items()}
        longest = max(map(len, columns.values()), default=0)
        history = [{name: each[row] for name, each in columns.items() if row < len(each)} for row in range(longest)]
    rows = [row if isinstance(row, Mapping) else {UNNAMED: row} for row in history]
    return [{name: value.item() if hasattr(value, "item") else value for name, value in row.items()} for row in rows]
