"""What Keras' `fit` and the Transformers Trainer print, among whatever else a script does."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

import pandas as pd

from instep.histories.records import from_records

_NUMBER = r"[-+]?(?:\d+\.?\d*(?:[eE][-+]?\d+)?|nan|inf)"
_KERAS_VALUE = re.compile(rf" - ([A-Za-z_][\w./@-]*): ({_NUMBER})")
_KERAS_EPOCH = re.compile(r"\bEpoch (\d+)/\d+\s*$")
# What stands before the first value: the batches with a bar or the time, or the time alone.
_KERAS_START = re.compile(
    r"(?:(?:^|\s)(\d+)/(\d+|Unknown)( \[[=>.]+\]| \S{20,60})?(?: -)? |^\s*(?:- )?)"
    r"(?:ETA: [\d:]+s?|\d+s|\d+:[\d:]+)(?: -)?(?: \d+[mu]?s/\w+(?: -)?)* ?$"
)
_TRAINER_RECORD = re.compile(r"(?m)(?:^|(?<=[ \]]))\{'[^\n{}]*\}")
_TRAINER_VALUE = re.compile(rf"'([^']+)': (?:'|[\w.]+\()?({_NUMBER})(?=[',)}}])")
_TRAINER_PHASE = re.compile(r"'(phase|mode|split|stage)': '(\w+)'")


def without_escapes(text: str) -> str:
    """Colours, cursor moves and backspaces."""
    return re.sub(r"\x1b\[[0-9;?]*[A-Za-z]|\x08+", "", text) if "\x1b" in text or "\b" in text else text


def read_console(text: str) -> pd.DataFrame | None:
    """None for any other text."""
    if "{'" in text and (records := list(_trainer_records(without_escapes(text)))):
        return from_records(records, "the console output of a Transformers Trainer", [])
    if _KERAS_VALUE.search(text) and (bars := _keras_bars(without_escapes(text))):
        return _read_keras(bars)
    return None


def _trainer_records(text: str) -> Iterator[dict[str, float | str]]:
    """Its logs are printed as dicts, of numbers or of numbers in quotes. Settings are too, but have no loss."""
    for found in _TRAINER_RECORD.finditer(text):
        record = {name: float(value) for name, value in _TRAINER_VALUE.findall(found[0])}
        evaluated = "epoch" in record and any(name.endswith("_runtime") for name in record)
        if evaluated or any(name.endswith("loss") for name in record):
            yield {**record, **dict(_TRAINER_PHASE.findall(found[0]))}


@dataclass
class _Bar:
    """One pass over the data, as its last update shows it."""

    epoch: int
    done: int
    total: int | None
    values: dict[str, float]
    drawn: bool  # with a bar, which is drawn again and again
    trains: bool = False
    updates: int = 1

    @property
    def finished(self) -> bool:
        return self.total is None or self.done >= self.total

    @property
    def validated(self) -> bool:
        return any(name.startswith("val_") for name in self.values)

    def is_redrawn_as(self, later: "_Bar") -> bool:
        if self.validated or later.epoch != self.epoch or later.done < self.done:
            return False
        if later.validated or not self.finished or (self.total is None and self.drawn):
            return True
        return later.drawn and later.total == self.total and (self.updates > 1) != (self.total == 1)


def _keras_bars(text: str) -> list[_Bar]:
    bars: list[_Bar] = []
    epoch, begun = 0, False
    for line in text.split("\n"):
        if heading := _KERAS_EPOCH.search(line):
            epoch, begun = int(heading[1]), True
        elif bar := _keras_bar(line, epoch):
            if bars and not begun and bars[-1].is_redrawn_as(bar):
                previous = bars.pop()
                bar.trains, bar.updates = previous.trains, previous.updates + 1
            else:
                bar.trains, begun = begun, False
            bars.append(bar)
    if bars and not epoch:  # a single epoch gets no heading
        bars[0].trains = True
        for bar in bars:
            bar.epoch = 1
    return bars


def _keras_bar(line: str, epoch: int) -> _Bar | None:
    first = _KERAS_VALUE.search(line)
    while first and first[1] == "ETA":
        first = _KERAS_VALUE.search(line, first.end())
    if not first or not (start := _KERAS_START.search(line[max(0, first.start() - 200) : first.start()])):
        return None
    done, total, drawn = start.groups()
    values = {name: float(value) for name, value in _KERAS_VALUE.findall(line, first.start())}
    unknown = total == "Unknown"
    return _Bar(epoch, int(done or 0), int(total) if total and not unknown else None, values, bool(drawn) or unknown)


def _read_keras(bars: list[_Bar]) -> pd.DataFrame:
    records, notes = [], []
    for bar in bars:
        values = bar.values
        if not bar.finished:  # a mean so far isn't the epoch's, but a NaN is one for good
            values = {name: value for name, value in values.items() if not math.isfinite(value)}
            notes.append(f"A pass of epoch {bar.epoch} breaks off at batch {bar.done}; its finite means were left out.")
        prefix = "" if bar.trains else "eval/"
        records.append({"epoch": bar.epoch} | {prefix + name: value for name, value in values.items()})
    return from_records(records, "the console output of Keras", notes)
