"""A training's history: what the probe saw, what the script logged, and a file that it wrote."""

import contextlib
import glob
import os
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd

from instep.errors import InputError
from instep.histories.folders import natural_order
from instep.histories.frame import one_run, rows_by_name
from instep.histories.read import read_history
from instep.records.setups import Training
from instep.records.trace import RankTrace

PROBE, FILE = "probe", "file"
LOSS, STEP_TIME, RATE = "loss", "step_time", "lr"
LOGGED = "logged/"  # goes before a script's metric that has the name of one of the probe's

# `label` is the step under which the script logged a value; `step` counts optimizer steps, alike on both sides.
_TYPES = {"metric": str, "step": float, "value": float, "epoch": float, "source": str, "label": float}
_Row = tuple[str, float, float, float, str, float | None]


def history_of(training: Training, written: pd.DataFrame | None = None) -> pd.DataFrame:
    """A tidy frame with the further columns `source` and `label`. `written` comes from `written_history`."""
    probed, logged = _frame(_probed(training.traces)), _frame(_logged(training.traces))
    if written is not None:
        written = written.assign(source=FILE, label=written["step"])[list(_TYPES)].astype(_TYPES)
        logged = pd.concat([logged[~logged["metric"].isin(written["metric"].unique())], written])
    taken = logged["metric"].isin(probed["metric"].unique())
    logged = logged.assign(metric=logged["metric"].mask(taken, LOGGED + logged["metric"]))
    frame = pd.concat([probed, logged], ignore_index=True)
    return frame.astype({"step": "int64"}) if (frame["step"] % 1 == 0).all() else frame


def _frame(rows: list[_Row]) -> pd.DataFrame:
    return pd.DataFrame(rows, columns=list(_TYPES)).astype(_TYPES)


def _probed(traces: list[RankTrace]) -> list[_Row]:
    if not traces:
        return []
    losses: dict[int, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for trace in traces:
        for step in trace.steps:
            if step.loss is not None:
                losses[step.step][trace.header.rank] += step.loss  # optimizers that take turns add up
    steps = list({step.step: step for step in traces[0].steps}.values())
    values = [(LOSS, step, sum(ranks.values()) / len(ranks)) for step in steps if (ranks := losses.get(step.step))]
    values += [(STEP_TIME, step, step.time - before.time) for before, step in pairwise(steps)]
    values += [(RATE, step, step.lr[0]) for step in steps if step.lr]
    return [(metric, step.step, value, step.epoch, PROBE, None) for metric, step, value in values]


def _logged(traces: list[RankTrace]) -> list[_Row]:
    """Each metric comes from the first rank and logger that had it, as the others repeat it."""
    owners: dict[str, tuple[int, str]] = {}
    return [
        (one.name, one.step, one.value, one.epoch, one.source, one.label)
        for trace in traces
        for one in trace.logged
        if owners.setdefault(one.name, (trace.header.rank, one.source)) == (trace.header.rank, one.source)
    ]


def written_history(training: Training, path: str | None, pattern: str | None) -> pd.DataFrame:
    """Reads what this training wrote to `path`, or else printed. A file that was there before is never read."""
    if path is None:
        return _printed(training, pattern)
    setup = training.setup
    for field, value in {"{output}": training.files.output, "{ranks}": setup.ranks, "{seed}": setup.seed}.items():
        path = path.replace(field, str(value))
    asked = Path(os.path.abspath(setup.cwd / os.path.expanduser(path)))
    for place in map(training.files.as_written, (asked, asked.resolve())):
        matches = [place] if place.exists() else map(Path, glob.glob(str(place), recursive=True))
        # A file that the script only opened or moved is a copy of the user's, and has kept its time.
        began = training.files.plan.stat().st_mtime_ns
        if found := sorted((match for match in matches if match.stat().st_mtime_ns >= began), key=natural_order):
            history = read_history(found[-1], pattern=pattern)
            return one_run(history, _appended_run(history, asked, pattern), how="a history path that holds one")
    stale = " (one from before is there, and was not read)" if asked.exists() else ""
    raise InputError(f"The training wrote no history at {path}{stale}. {_what_it_wrote(training)}")


def _appended_run(history: pd.DataFrame, original: Path, pattern: str | None) -> str | None:
    """The one run that a training added to the user's own file, if that is what it did."""
    runs = list(rows_by_name(history["run"]))
    if len(runs) > 1 and original.exists():
        with contextlib.suppress(InputError):
            before = read_history(original, pattern=pattern)
            if np.array_equal(before["value"], history["value"][history["run"] != runs[-1]], equal_nan=True):
                return runs[-1]
    return None


def _printed(training: Training, pattern: str | None) -> pd.DataFrame:
    """From the first rank whose output matches."""
    problems = []
    for rank in range(training.setup.ranks):
        try:
            with training.printed(rank) as log:
                return one_run(read_history(log, pattern=pattern), how="a pattern that matches one")
        except InputError as error:
            problems.append(error)
    raise problems[0]


def _what_it_wrote(training: Training) -> str:
    written, output = training.files.written, training.files.output
    names = [os.path.relpath("/" / path.relative_to(written), training.setup.cwd) for path in _some_files(written)]
    names += [f"{{output}}/{path.relative_to(output)}" for path in _some_files(output)]
    return f"It wrote: {', '.join(names)}." if names else "It wrote no file at all."


def _some_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())[:8]
