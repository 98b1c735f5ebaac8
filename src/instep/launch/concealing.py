"""Takes the secrets out of the files that an ended training leaves."""

import gzip
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from instep.records.folders import TrainingFolder, write_whole
from instep.records.secrets import Concealer

_BLOCK_BYTES = 1 << 20


def conceal_files(files: TrainingFolder, ranks: int, concealer: Concealer) -> dict[int, bytes]:
    """Returns the logs that it changed, as they were and compressed: checks must judge what was really printed."""
    for path in files.root.glob(files.trace(0).name.replace("0", "*")):
        _conceal_trace(path, concealer)
    for rank, end in files.messages("end").items():
        if (concealed := _prose(end, concealer)) != end:
            write_whole(files.message("end", rank), json.dumps(concealed))
    originals = {}
    for rank in range(ranks):
        if (log := files.log(rank)).exists() and any(concealer.text(block) != block for block in _blocks(log)):
            originals[rank] = gzip.compress(log.read_bytes(), compresslevel=1)
            write_whole(log, "".join(map(concealer.text, _blocks(log))).encode(errors="surrogateescape"))
    return originals


def _blocks(log: Path) -> Iterator[str]:
    with log.open(encoding="utf-8", errors="surrogateescape", newline="") as file:
        while lines := file.readlines(_BLOCK_BYTES):
            yield "".join(lines)


def _conceal_trace(path: Path, concealer: Concealer) -> None:
    changes = {}
    with path.open("rb") as lines:
        for line in lines:
            if not line.startswith((b'{"kind":"end"', b'{"kind":"fact"')):
                continue
            if not line.endswith(b"\n"):  # its writer was killed, and no reader takes it
                changes[line] = b""
            elif (concealed := _prose(fields := json.loads(line), concealer)) != fields:
                changes[line] = json.dumps(concealed, separators=(",", ":")).encode() + b"\n"
    if changes:
        write_whole(path, b"".join(changes.get(line, line) for line in path.read_bytes().splitlines(keepends=True)))


def _prose(value: Any, concealer: Concealer) -> Any:
    """Conceals sentences and URLs. The names of tensors and layers stay, as verdicts rest on them."""
    if isinstance(value, dict):
        return {key: _prose(item, concealer) for key, item in value.items()}
    if isinstance(value, list):
        return [_prose(item, concealer) for item in value]
    return concealer.text(value) if isinstance(value, str) and (" " in value or "://" in value) else value
