"""The password of the servers that instep starts. Whoever has it can run programs as this user."""

import fcntl
import os
import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil
from prefect.settings import get_current_settings

from instep.errors import InputError, MachineError
from instep.records import store
from instep.records.privacy import close_to_others, keep_private

LOOPBACK = "127.0.0.1"
SERVER_VARIABLE = "PREFECT_SERVER_API_AUTH_STRING"
CLIENT_VARIABLE = "PREFECT_API_AUTH_STRING"


def password_file() -> Path:
    return store.home() / "server-password"


def chosen_password() -> str | None:
    """The one in Prefect's own settings: the server's, or else its clients'."""
    settings = get_current_settings()
    given = (settings.server.api.auth_string, settings.api.auth_string)
    return next(filter(None, (each.get_secret_value() for each in given if each)), None)


def stored_password() -> str:
    """Made on first use. Removing its file makes a new one."""
    keep_private(store.home())
    # The file is its own lock, so that two first starts agree. `instep:` lets it be concealed by its shape.
    with open(password_file(), "a+", opener=lambda path, flags: os.open(path, flags | os.O_NOFOLLOW, 0o600)) as file:
        with suppress(OSError):  # some shared file systems have no locks
            fcntl.flock(file, fcntl.LOCK_EX)
        if os.fstat(file.fileno()).st_uid != os.geteuid():
            raise InputError(f"{password_file()} belongs to another user. Set INSTEP_HOME to a folder of your own.")
        close_to_others(password_file())
        file.seek(0)
        if not (password := file.read().strip()):
            print(password := f"instep:{secrets.token_hex(24)}", file=file)
    return password


def password_on_file() -> str | None:
    return stored_password() if password_file().exists() else None


def api_url(port: int) -> str:
    """Never `localhost`, which may lead to another user's listener on ::1."""
    return f"http://{LOOPBACK}:{port}/api"


@dataclass(frozen=True)
class OwnServer:
    process: psutil.Process
    port: int
    password: str = field(repr=False)

    def verify(self) -> None:
        """A worker that outlived it would hand the password to whoever takes the port, and run what they say."""
        if not any(listening([self.process], self.port)):
            raise MachineError(f"The server on port {self.port} has stopped. Start it again, and then this.")


def own_server(url: str) -> OwnServer | None:
    """The server behind the URL, if it is a process of this user that holds one of the user's passwords already.

    Anybody can listen on a port once it is free, so an address proves nothing.
    """
    if not (address := re.fullmatch(r"http://(?:127\.0\.0\.1|localhost):(\d+)/api/?", url)):
        return None
    known = [chosen_password(), password_on_file()]
    for process in listening(psutil.process_iter(), port := int(address[1])):
        with suppress(psutil.Error):
            if (password := process.environ().get(SERVER_VARIABLE)) and password in known:
                return OwnServer(process, port, password)
    return None


def listening(processes: Iterable[psutil.Process], port: int) -> Iterator[psutil.Process]:
    """Those of this user that listen on the port of loopback."""
    for process in processes:
        with suppress(psutil.Error):
            sockets = process.net_connections("tcp4") if process.uids().effective == os.geteuid() else []
            if any(each.status == psutil.CONN_LISTEN and each.laddr == (LOOPBACK, port) for each in sockets):
                yield process
