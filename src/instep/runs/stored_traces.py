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
_RESTORE = "Restore it from version control. Or take `trace` out of the baseline, run the suite and accept that run."


def packed(traces: Sequence[RankTrace]) -> bytes:
    """The ranks' JSON Lines, with an empty line after each rank's."""
    lines = []
    for trace in traces:
        lines += [*map(to_line, trace.records()), "\n"]
    return gzip.compress("".join(lines).encode(), mtime=0)


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def read_traces(path: Path, expected_checksum: str | None = None, remedy: str = _RESTORE) -> list[RankTrace]:
    """Every rank's, or an InputError: a part of a trace would pass where the whole fails."""
    try:
        if expected_checksum not in (None, checksum(path.read_bytes())):
            raise InputError(f"{path} is not the trace that its baseline was accepted with. {remedy}")
        with gzip.open(path) as file:
            content = file.read(MAX_BYTES)
        traces = _ranks_in(content)
    except InputError:
        raise
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(
            f"Can't read the trace {path}: {getattr(error, 'strerror', None) or error}. {remedy}"
        ) from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise InputError(f"Can't read the trace {path}: it holds a line that is no record. {remedy}") from None
    if expected_checksum is None and not (content.endswith(b"\n\n") and _all_there(traces)):
        raise InputError(f"The trace {path} is cut short: a rank or some of its steps are missing. {remedy}")
    return traces


def _ranks_in(content: bytes) -> list[RankTrace]:
    traces = []
    with tempfile.TemporaryDirectory() as folder:
        for rank in filter(None, content.split(b"\n\n")):
            (unpacked := Path(folder, "trace.jsonl")).write_bytes(rank + b"\n")
            traces.append(read_rank(unpacked))
    return [trace for trace in traces if trace]


def _all_there(traces: Sequence[RankTrace]) -> bool:
    if not (traces and all(trace.steps for trace in traces)):
        return False
    return [trace.header.rank for trace in traces] == list(range(traces[0].header.world))
