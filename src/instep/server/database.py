"""Prefect's SQLite file, which holds the runs' logs and the key to the Secret blocks."""

import fcntl
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from prefect.settings import get_current_settings

from instep.errors import MachineError
from instep.records import store
from instep.records.privacy import close_to_others


@contextmanager
def claimed() -> Iterator[None]:
    """For this user and this machine. Enter it under a lock that all machines take."""
    url = get_current_settings().server.database.connection_url
    if not (url and (found := re.fullmatch(r"sqlite[\w+]*:///(?!file:|:memory:)([^?]+).*", url.get_secret_value()))):
        yield
        return
    with suppress(OSError):  # the server says what is wrong with it
        Path(found[1]).touch(mode=0o600, exist_ok=False)
    for suffix in ("", "-wal", "-shm", "-journal"):  # SQLite gives its side files the main one's mode
        close_to_others(Path(found[1] + suffix))
    with _for_this_machine(Path(found[1])):
        yield


@contextmanager
def _for_this_machine(database: Path) -> Iterator[None]:
    """Prefect has SQLite write ahead, through shared memory: writers on two machines would corrupt the file."""
    folder = get_current_settings().home
    own = folder / f"instep-on-{store.folder_name(socket.gethostname())}.lock"
    for other in set(folder.glob("instep-on-*.lock")) - {own}:
        with other.open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise MachineError(
                    f"{database} is in use on {other.stem.removeprefix('instep-on-')}, and two machines would corrupt "
                    "it. Run instep there, join a server with PREFECT_API_URL, or set PREFECT_HOME to a local folder."
                ) from None
    with own.open("a+") as file:  # NFS gives a shared lock only to a reader
        fcntl.flock(file, fcntl.LOCK_SH)
        yield
