"""Logs that mix the rows of training and validation: which row is whose, and what its metrics are then called."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from instep.histories.axes import key
from instep.histories.cells import Cells, Column
from instep.histories.frame import Series

_WORDS = {"train", "training", "trn", "tr", "fit", "val", "valid", "validate", "validating", "validation", "dev"}
_WORDS |= {"eval", "evaluate", "evaluating", "evaluation", "test", "testing", "holdout", "predict"}
_COLUMNS = {"phase", "mode", "split", "stage", "subset", "set", "dataset", "partition", "loop", "loader", "type"}
_COLUMNS |= {"kind", "event", "prefix", "context"}
_MAX_PHASES = 32


@dataclass
class Phases:
    column: str | None  # None where it is the rows' keys that tell them apart
    labels: "pd.Categorical[Any]"
    certain: bool  # if not, they count only where rows would otherwise share steps


def find_phases(texts: dict[str, Cells], columns: dict[str, Column], count: int) -> Phases | None:
    found = [phases for name, cells in texts.items() if (phases := _in_column(name, cells, count))]
    return max(found, key=lambda phases: phases.certain) if found else _of_mmengine(columns, count)


def _in_column(name: str, cells: Cells, count: int) -> Phases | None:
    if any(len(part.unique()) > _MAX_PHASES for part in cells.texts.chunks):
        return None
    values = [value.lower() for value in cells.texts.unique().to_pylist()]
    if not 2 <= len(values) + (cells.rows is not None) <= _MAX_PHASES:
        return None
    if set(values) <= {"true", "false"} and (flag := key(name).removeprefix("is_")) in _WORDS:
        yes, no = ("train", "val") if flag.startswith("tr") else (flag, "train")
        labels = cells.labels(count)
        codes = np.array([label.lower() == "true" for label in labels.categories], np.int8)[labels.codes]
        return Phases(name, pd.Categorical.from_codes(codes, pd.Index([no, yes])), certain=True)
    by_name = re.split("[_/]", key(name))[-1] in _COLUMNS
    if by_name or set(values) <= _WORDS:
        return Phases(name, _spelled_alike(cells.labels(count)), certain=any(map(_names_phase, values)))
    return None


def _spelled_alike(labels: "pd.Categorical[Any]") -> "pd.Categorical[Any]":
    """`Train` and `train:` are the phase `train`, which would otherwise lose those rows."""
    words = [label.strip(" .:*[]").lower() or label for label in labels.categories]
    names = list(dict.fromkeys(words))
    codes = np.array([names.index(word) for word in words], np.int8)
    return pd.Categorical.from_codes(codes[labels.codes], pd.Index(names))


def _of_mmengine(columns: dict[str, Column], count: int) -> Phases | None:
    """Its validation rows lack the rate and the iteration. Their `step` is the epoch, and they have a `time` too."""
    if not {"step", "time", "data_time"} <= set(columns):
        return None
    for name in ("iter", "lr", "base_lr", "epoch"):
        if name in columns and (rows := columns[name].rows) is not None:
            codes = np.ones(count, np.int8)
            codes[rows] = 0
            return Phases(None, pd.Categorical.from_codes(codes, pd.Index(["", "val"])), certain=False)
    return None


def is_phase(word: str) -> bool:
    return word.lower() in _WORDS


def _names_phase(name: str) -> bool:
    return not _WORDS.isdisjoint(re.findall("[a-z]+", name.lower()))


def with_phase_in_name(series: dict[str, list[Series]], phases: Phases) -> list[Series]:
    """A metric of one phase alone keeps a name that says so already, and the name that MMEngine gave it."""
    uses = Counter(one.metric for own in series.values() for one in own)
    for phase, own in series.items():
        for one in own:
            if phase and (uses[one.metric] > 1 or (phases.column and not _names_phase(one.metric))):
                one.metric = f"{phase}/{one.metric}"
    return [one for own in series.values() for one in own]


def in_every_phase(asked: Iterable[str], known: Sequence[str]) -> list[str]:
    """Where there is no `loss`, it stands for `train/loss` and `val/loss`."""
    names: list[str] = []
    for metric in asked:
        phased = [name for name in known if name.partition("/")[2] == metric and _names_phase(name.partition("/")[0])]
        names += phased if phased and metric not in known else [metric]
    return list(dict.fromkeys(names))
