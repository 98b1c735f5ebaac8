"""The messages of a running training, with as few looks at its folder as will do: that may be on a file server."""

import time
from typing import Any

from instep.records.folders import TrainingFolder, read_json
from instep.records.messages import Heartbeat, ProcessExit, RankEnd

_HEARTBEAT_SECONDS = 1.0


class Inbox:
    def __init__(self, files: TrainingFolder) -> None:
        self._files = files
        self.exits: dict[int, ProcessExit] = {}
        self.ends: dict[int, RankEnd] = {}
        self.refusals: dict[int, str] = {}  # of a script's rank count
        self.unstarted: dict[int, str] = {}  # why a container is not running
        self.heartbeats: dict[int, Heartbeat] = {}
        self._heard_at = 0.0

    def look(self) -> None:
        """One listing. Each message is read once."""
        kinds: dict[str, tuple[dict[int, Any], Any]] = {
            "exit": (self.exits, lambda fields: ProcessExit(**fields)),
            "end": (self.ends, lambda fields: RankEnd(**fields)),
            "count": (self.refusals, str),
            "unstarted": (self.unstarted, str),
        }
        for kind, number in self._files.posted():
            if kind in kinds and number not in kinds[kind][0]:
                known, make = kinds[kind]
                if (content := read_json(self._files.message(kind, number))) is not None:
                    known[number] = make(content)
        if time.monotonic() - self._heard_at > _HEARTBEAT_SECONDS:
            self.hear()

    def hear(self) -> None:
        self.heartbeats |= self._files.heartbeats()
        self._heard_at = time.monotonic()
