"""The step check's traces of all ranks, in one compressed file."""

import gzip
import hashlib
import tempfile
import zlib
from collections.abc import Sequence
from pathlib import Path

from instep.errors import InputError
from instep.records.trace import RankTrace, read_rank, to_line

MAX_BYTES = 1 << 30  # unpacked


def packed(traces: Sequence[RankTrace]) -> bytes:
    """The ranks' JSON Lines, with an empty line after each rank's."""
    lines = []
    for trace in traces:
        lines += [*map(to_line, trace.records()), "\n"]
    return gzip.compress("".join(lines).encode(), mtime=0)


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def read_traces(path: Path, expected_checksum: str) -> list[RankTrace]:
    again = "Restore it from version control, or accept a run again."
    try:
        if checksum(path.read_bytes()) != expected_checksum:
            raise InputError(f"{path} is not the trace that its baseline was accepted with. {again}")
        with gzip.open(path) as file:
            content = file.read(MAX_BYTES)
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"Can't read the baseline's trace {path}: {reason}. {again}") from None
    traces = []
    with tempfile.TemporaryDirectory() as folder:
        for rank in filter(None, content.split(b"\n\n")):
            (unpacked := Path(folder, path.stem)).write_bytes(rank + b"\n")
            traces.append(read_rank(unpacked))
    return [trace for trace in traces if trace]
