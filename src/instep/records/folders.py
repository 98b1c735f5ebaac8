"""The files of one training. The probe and the orchestrator both take their names from here."""

from __future__ import annotations

import errno
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from instep.records.messages import Collectives, Heartbeat, ProcessExit, Proof
from instep.records.trace import RankTrace, read_rank

_MESSAGE = re.compile(r"([a-z-]+)-(\d+)\.json")


def write_whole(path: Path, content: str | bytes) -> None:
    """Writes a file so that no reader, crash or full disk ever leaves half of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}.part")
    try:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read_json(path: Path) -> Any:
    """The content of a file made by `write_whole`, or None while there is none."""
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE):  # on NFS, another host has just replaced it
            raise
        return None


def heartbeat_pipe(temporary: Path) -> Path:
    """On each node, from its ranks to its supervisor."""
    return temporary / ".instep-heartbeats"


@dataclass(frozen=True)
class TrainingFolder:
    root: Path

    @property
    def plan(self) -> Path:
        return self.root / "plan.json"

    @property
    def output(self) -> Path:
        """What `{output}` stands for. Writes to it go straight through."""
        return self.root / "output"

    @property
    def written(self) -> Path:
        """What the training wrote anywhere else, under the absolute path that it asked for."""
        return self.root / "written"

    @property
    def objects(self) -> Path:
        """What it wrote to object stores, as SCHEME/BUCKET/KEY."""
        return self.root / "objects"

    @property
    def held_back(self) -> Path:
        """A line for each change that was kept from an object store. Any process adds to it, not only ranks."""
        return self.root / "held-back.txt"

    def note_held_back(self, what: str) -> None:
        with self.held_back.open("a", encoding="utf-8", errors="replace") as file:
            file.write(" ".join(what.splitlines()) + "\n")

    @property
    def work(self) -> Path:
        """What processes tell each other while they run. It is removed once the case is judged."""
        return self.root / "work"

    @property
    def looks(self) -> Path:
        return self.work / "looks"

    @property
    def reference_plan(self) -> Path:
        return self.work / "reference.json"

    @property
    def removed(self) -> Path:
        """Marks of the user's files that the training believes it removed."""
        return self.work / "removed"

    @property
    def refused(self) -> Path:
        """The paths to which the guard refused a write, each followed by a NUL."""
        return self.work / "refused"

    @property
    def programs(self) -> Path:
        """What its shell commands find first on PATH."""
        return self.work / "bin"

    @property
    def mlflow(self) -> Path:
        """The store that MLflow gets in place of the user's."""
        return self.work / "mlflow"

    def log(self, process: int) -> Path:
        return self.root / f"rank-{process}.log"

    def trace(self, rank: int) -> Path:
        return self.root / f"trace-{rank}.jsonl"

    def traces(self) -> list[RankTrace]:
        """Every rank's trace, in rank order."""
        found = (read_rank(path) for path in self.root.glob("trace-*.jsonl"))
        traces = sorted((trace for trace in found if trace), key=lambda trace: trace.header.rank)
        if traces and self.held_back.exists():
            changes = list(dict.fromkeys(self.held_back.read_text("utf-8", "replace").splitlines()))
            others = [f"{len(changes) - 5} more changes to object stores"] * (len(changes) > 5)
            traces[0].facts.blocked += (*changes[:5], *others)
        return traces

    def imports(self, rank: int) -> Path:
        """The user's own files that the rank imported. Not in its trace, which may be committed with a baseline."""
        return self.root / f"imports-{rank}.json"

    def imported(self) -> set[str]:
        return {file for path in self.root.glob("imports-*.json") for file in read_json(path)}

    def message(self, kind: str, number: int | str) -> Path:
        """A small JSON file that a process leaves for the others, such as its exit status."""
        return self.work / f"{kind}-{number}.json"

    def posted(self) -> list[tuple[str, int]]:
        """The kind and number of each message."""
        names = os.listdir(self.work) if self.work.is_dir() else []
        return [(found[1], int(found[2])) for found in map(_MESSAGE.fullmatch, names) if found]

    def numbers(self, kind: str) -> list[int]:
        return [number for other, number in self.posted() if other == kind]

    def messages(self, kind: str) -> dict[int, Any]:
        found = {number: read_json(self.message(kind, number)) for number in self.numbers(kind)}
        return {number: message for number, message in found.items() if message is not None}

    def say_shifts_worked(self, count: int) -> None:
        self.message("shifts", count).touch()
        self.message("shifts", count - 1).unlink(missing_ok=True)

    def shifts_worked(self) -> int:
        return max(self.numbers("shifts"), default=0)

    def heartbeats_of_node(self, number: int) -> Path:
        return self.work / "heartbeats" / f"{number}.json"

    def heartbeats(self) -> dict[int, Heartbeat]:
        nodes = (read_json(path) or {} for path in self.heartbeats_of_node(0).parent.glob("[0-9]*.json"))
        found = [(int(rank), Heartbeat(**fields)) for node in nodes for rank, fields in node.items()]
        return dict(sorted(found, key=lambda entry: entry[1].number))

    def exits(self) -> dict[int, ProcessExit]:
        return {process: ProcessExit(**fields) for process, fields in self.messages("exit").items()}

    def proofs(self) -> dict[int, Proof]:
        return {
            rank: Proof(**{**fields, "collectives": fields["collectives"] and Collectives(**fields["collectives"])})
            for rank, fields in self.messages("proof").items()
        }

    def data(self, kind: str, rank: int, number: int) -> Path:
        """What a rank keeps for the reference to replay: a pass's indices, a batch's samples, its random draws."""
        return self.work / "data" / f"{kind}-{rank}-{number}"

    def as_written(self, path: Path) -> Path:
        """Where the file is that the training believes it wrote to the absolute `path`."""
        path = path.resolve()
        return path if path.is_relative_to(self.root) else self.written / path.relative_to(path.anchor)
