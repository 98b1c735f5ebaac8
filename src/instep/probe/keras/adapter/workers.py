"""One process or several? A training starts a process per rank, and the script's strategy decides whether they stay."""

from __future__ import annotations

import contextlib
import json
import os
import re
import socket
import sys
import time
from pathlib import Path

from instep.probe.session import Session
from instep.records.folders import read_json, write_whole

_STARTED_AS_RANK = "INSTEP_WORKER_PID"
_ASKS_FOR_WORKERS = re.compile(r"worker|mwms|torch", re.IGNORECASE)


class Workers:
    def __init__(self, session: Session) -> None:
        self._session, plan = session, session.plan
        if plan.layout != "ranks" or "RANK" not in os.environ:
            return
        os.environ.setdefault(_STARTED_AS_RANK, str(os.getpid()))
        if not self.is_ours:
            return
        if os.environ.get("TF_CONFIG") != "":  # set but empty, it keeps a script that looks for it in one process
            # Scripts read their index and the number of workers from it. The addresses are settled in `meet`.
            host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            _configure([f"{host}:{port + place}" for place in range(plan.ranks)])
        if _rank() and _likely_one_process():
            self._await_decision()

    @property
    def is_ours(self) -> bool:
        """Whether instep started this process as a rank, rather than a launcher of the user's."""
        return os.environ.get(_STARTED_AS_RANK) == str(os.getpid())

    def decide(self, *, one_process: bool) -> None:
        """Says which it is. Where one process holds all replicas, the other copies of the script end here."""
        if not self.is_ours:
            return
        if not _rank():
            write_whole(self._session.files.message("layout", 0), json.dumps(one_process))
        elif one_process:
            self._session.withdraw()
            os._exit(0)

    def meet(self) -> None:
        """Agrees with the other workers on ports that are free now, whatever addresses the script has written down."""
        host = "127.0.0.1" if os.environ["MASTER_ADDR"] == "127.0.0.1" else socket.gethostname()
        with socket.socket() as held:
            held.bind((host, 0))
            write_whole(self._session.files.message("address", _rank()), json.dumps(f"{host}:{held.getsockname()[1]}"))
            while len(self._session.files.numbers("address")) < self._session.plan.ranks:
                if gone := self._session.files.numbers("exit"):
                    sys.exit(f"instep: worker {min(gone)} ended without making a MultiWorkerMirroredStrategy.")
                time.sleep(self._session.plan.pause)
        addresses = self._session.files.messages("address")
        _configure([addresses[rank] for rank in sorted(addresses)])

    def _await_decision(self) -> None:
        files, one_process = self._session.files, None
        while one_process is None:
            time.sleep(self._session.plan.pause)
            one_process = read_json(files.message("layout", 0))
            if one_process is None and files.message("exit", 0).exists():
                os._exit(0)
            if one_process is None and files.trace(0).exists():  # it has joined a process group, and waits for us
                one_process = bool(read_json(files.message("layout", 0)))
        self.decide(one_process=one_process)


def _rank() -> int:
    return int(os.environ.get("RANK", 0))


def _configure(addresses: list[str]) -> None:
    task = {"type": "worker", "index": _rank()}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": addresses}, "task": task})


def _likely_one_process() -> bool:
    """A guess from the script's text. A wrong one costs an import of TensorFlow, and changes no result."""
    script, *arguments = [*sys.orig_argv[1:], ""]
    with contextlib.suppress(OSError):
        text = Path(script).read_text(errors="replace")
        if re.search(r"\bMirroredStrategy\(", text):
            may_be_several = "MultiWorkerMirroredStrategy" in text or "torch" in text
            return not (may_be_several and _ASKS_FOR_WORKERS.search(" ".join(arguments)))
    return False
