"""Finds a history's format from its content."""

import csv
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
import pyarrow as pa

from instep.errors import InputError
from instep.histories import events, marked, mlflow, records
from instep.histories.consoles import read_console
from instep.histories.documents import read_document
from instep.histories.folders import read_folder
from instep.histories.frame import COLUMNS, Unreadable
from instep.histories.patterns import read_by_pattern
from instep.histories.tables import Table, read_table
from instep.records.paths import user_path
from instep.text import decode

FORMAT = 1  # of the Parquet files that instep writes
MAX_BYTES = 1 << 30
_REFUSED = {
    b"PK\x03\x04": "it is a ZIP archive or an Excel workbook. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "it is an Excel workbook. Save it as CSV",
    b"\x1f\x8b": "it is compressed. Unpack it first",
    b"version https://git-lfs": "it is a Git LFS pointer. Fetch the file with `git lfs pull`",
}


def read_history(path: str | os.PathLike[str], *, pattern: str | None = None) -> pd.DataFrame:
    """Reads a training history, from a file or folder of any known format, as a row per value.

    The columns are `metric`, `step`, `value`, `epoch` (NaN where unknown) and `run`. `attrs["notes"]` says what was
    odd about the file. With `pattern`, the file is a script's output, and the pattern's named groups are the metrics.
    Raises InputError with the reason if it can't be read.
    """
    source = user_path(path)
    try:
        frame = read_folder(source, read_history) if source.is_dir() and not pattern else _read_file(source, pattern)
    except InputError:
        raise
    except Unreadable as error:
        raise InputError(f"Can't read {source}: {error}.") from None
    except OSError as error:
        raise InputError(f"Can't read {error.filename or source}: {error.strerror or error}.") from None
    except RecursionError:
        raise InputError(f"Can't read {source}: it is nested deeper than any history.") from None
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError, csv.Error, pa.ArrowException) as error:
        problem = f"the entry {error} is missing" if isinstance(error, KeyError) else str(error)[:200]
        raise InputError(f"Can't read {source}: it is not laid out as its format should be ({problem}).") from error
    frame.attrs["path"] = str(source)
    return frame


def read_either_way(paths: Sequence[Path], pattern: str | None) -> list[pd.DataFrame]:
    """With a pattern, at least one of the files must match it. The others may be of a known format."""
    frames, problems = [], []
    for path in paths:
        try:
            frames.append(read_history(path, pattern=pattern))
        except InputError as problem:
            problems.append(problem)
            if pattern is None or len(problems) == len(paths):
                raise problems[0] from None
            try:
                frames.append(read_history(path))
            except InputError:
                raise problem from None
    return frames


def _read_file(path: Path, pattern: str | None) -> pd.DataFrame:
    found = _parse_file(path, pattern)
    return found.history() if isinstance(found, Table) else found


def _parse_file(path: Path, pattern: str | None) -> pd.DataFrame | Table:
    with path.open("rb") as file:
        if file.peek(16).startswith(b"SQLite format 3\0"):
            return mlflow.read_database(path)
        if path.stat().st_size > MAX_BYTES or len(content := file.read(MAX_BYTES + 1)) > MAX_BYTES:
            raise Unreadable("it is larger than the limit of 1 GiB")
    if content.startswith(b"PAR1"):
        return _read_parquet(content)
    if events.is_event_file(content):
        return events.read_events(content)
    for start, reason in _REFUSED.items():
        if content.startswith(start):
            raise Unreadable(reason)
    text = decode(content)
    del content  # a large file isn't held twice
    while "\r\r" in text:
        text = text.replace("\r\r", "\r")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if not text or text.isspace():
        raise Unreadable("it is empty")
    if pattern:
        return read_by_pattern(text, pattern)
    if "\0" in text:
        raise Unreadable("it has zero bytes in it: it is damaged, or binary in no format that instep knows")
    return _read_text(text, path.name)


def _read_text(text: str, file_name: str) -> pd.DataFrame | Table:
    if marked.MLPERF_MARK + '{"' in text:
        return marked.read_mlperf(text)
    if marked.DLLOGGER_MARK + '{"' in text:
        return marked.read_dllogger(text)
    if text.startswith(
        ("```", "//")
    ):  # pasted from a chat, or given a comment; blanked so that lines keep their numbers
        text = re.sub(r"(?m)^(```|//).*", "", text)
    if not re.match(r'\s*[\[{]\s*[{"]', text) and (printed := read_console(text)) is not None:
        return printed
    if not re.match(r'\s*(\{\s*["\'}]|\[\s*([{\[\]"]|[-\d.eE]+\s*[,\]]\s*($|[-\dNn])))', text):
        return read_table(text, file_name)
    if re.match(r"\s*\{.*\}[ \t]*\n\s*\{", text):
        return records.read_json_lines(text)
    try:
        return read_document(json.loads(text))
    except json.JSONDecodeError as error:
        raise Unreadable(f"it is not valid JSON: {error.msg} on line {error.lineno}") from None


def _read_parquet(content: bytes) -> pd.DataFrame:
    frame = pd.read_parquet(pa.BufferReader(content))
    if frame.attrs.get("version", 0) > FORMAT:
        raise Unreadable(f"it is a history of format {frame.attrs['version']}. Upgrade instep to read it")
    if set(COLUMNS) <= set(frame) and "latest" in frame.attrs:
        if frame.empty:
            raise Unreadable("it holds no values")
        return frame
    return read_table(frame.to_csv(index=False), "").history()
