"""A child that ends its own descendants when its input closes, and whose descendants end with it if it is killed."""

import contextlib
import json
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import IO

from instep.launch import descendants


class TiedProcess:
    def __init__(
        self,
        script: str,
        order: Mapping[str, object] | Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        log: IO[bytes] | None = None,
    ) -> None:
        """The script reads `order` as a line of JSON, and starts nothing before."""
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", script],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env=env,
            start_new_session=True,
        )
        self.pid = self._process.pid
        self._mark = descendants.mark(self.pid)
        assert self._process.stdin
        self._lifeline = self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # `poll` tells
            self._lifeline.write(json.dumps(order).encode() + b"\n")
            self._lifeline.flush()

    def poll(self) -> int | None:
        return self._process.poll()

    def stop(self) -> None:
        """Returns once all are gone."""
        with contextlib.suppress(BrokenPipeError):
            self._lifeline.close()
        if self._process.wait():
            descendants.end_marked(self._mark)
