"""Prefect's server and worker as child processes that can't outlive instep."""

import fcntl
import os
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import psutil
from filelock import FileLock
from prefect.client.orchestration import get_client
from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL, get_current_settings, temporary_settings

from instep.errors import InputError, MachineError
from instep.launch.tied import TiedProcess
from instep.records import store
from instep.records.privacy import keep_private, make_private_folder
from instep.server import database, lifeline, password
from instep.server.password import LOOPBACK

START_SECONDS = 300
STOP_SECONDS = 20


@dataclass
class Service:
    name: str
    process: TiedProcess
    log: Path

    def verify(self) -> None:
        if self.process.poll() is not None:
            last = "\n".join(self.log.read_text(errors="replace").splitlines()[-8:])
            raise MachineError(f"Prefect's {self.name} stopped. The end of {self.log}:\n{last}")


@contextmanager
def _service(name: str, arguments: list[str], env: dict[str, str]) -> Iterator[Service]:
    log = store.service_log(name)
    keep_private(store.home())
    make_private_folder(log.parent)
    if log.exists() and log.stat().st_size > 10_000_000:
        log.replace(log.with_suffix(".old"))
    log.touch(mode=0o600)
    # -P: a file in the user's folder must not be taken for one of the service's modules.
    command = [sys.executable, "-P", "-m", *arguments]
    with log.open("ab") as output:
        process = TiedProcess(lifeline.__file__, command, env=os.environ | env, log=output)
    try:
        yield Service(name, process, log)
    finally:
        process.stop()


@contextmanager
def connected(*, lasting: bool = False, port: int = 0) -> Iterator[Service | None]:
    """Points Prefect at the server of PREFECT_API_URL or, where that is unset, at one that is started for the block.

    A lasting server also has the UI, the scheduler and automations.
    """
    settings = get_current_settings()
    if settings.api.url:
        own = password.own_server(settings.api.url)
        with _logged_in(own.port, own.password) if own else nullcontext():
            _greet(settings.api.url)
            yield None
        return
    port = _free(port)
    url, secret = password.api_url(port), password.chosen_password() or password.stored_password()
    env = {
        "PREFECT_API_URL": url,
        "INSTEP_HOME": str(store.home()),
        password.SERVER_VARIABLE: secret,
        password.CLIENT_VARIABLE: secret,  # the server's automations call it too
        # By default any page that is open in the user's browser could call the server, and so start programs.
        "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": f"http://{LOOPBACK}:{port},http://localhost:{port}",
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
    }
    if lasting:
        env["PREFECT_SERVER_UI_API_URL"] = os.environ.get("PREFECT_SERVER_UI_API_URL", "/api")
    else:
        env |= {"PREFECT__SERVER_EPHEMERAL": "1", "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false"}
    uvicorn = ["uvicorn", "--factory", "instep.server.app:create_app", "--log-level", "warning"]
    make_private_folder(settings.home)
    with ExitStack() as stack:
        with FileLock(settings.home / "instep-start.lock"):  # two first starts would race on the database's migration
            stack.enter_context(database.claimed())
            server = stack.enter_context(_service("server", [*uvicorn, "--host", LOOPBACK, "--port", str(port)], env))
            _await_health(server, port)
        with _logged_in(port, secret):
            yield server


@contextmanager
def serving() -> Iterator[bool]:
    """Yields whether this is the only lasting server on the database. Enter it as soon as that has started."""
    with (get_current_settings().home / "instep-up.lock").open("a+") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_alone = True
        except OSError:
            is_alone = False
        with suppress(OSError):  # some shared file systems have no locks
            fcntl.flock(lock, fcntl.LOCK_SH)
        yield is_alone


@contextmanager
def _logged_in(port: int, secret: str) -> Iterator[None]:
    """The password goes into Prefect's settings, and not into the environment that trainings inherit."""
    for name in ("no_proxy", "NO_PROXY"):
        os.environ[name] = ",".join(filter(None, [os.environ.get(name) or os.environ.get("NO_PROXY"), LOOPBACK]))
    with temporary_settings({PREFECT_API_URL: password.api_url(port), PREFECT_API_AUTH_STRING: secret}):
        yield


@contextmanager
def worker(pool: str, queues: list[str]) -> Iterator[Service]:
    api = get_current_settings().api
    env = {"PREFECT_API_URL": str(api.url)}
    if api.auth_string:
        env[password.CLIENT_VARIABLE] = api.auth_string.get_secret_value()
    arguments = ["prefect", "--no-prompt", "worker", "start", "--pool", pool, "--type", "process"]
    arguments += [f"--work-queue={queue}" for queue in queues]
    with _service("worker", arguments, env) as service:
        try:
            yield service
        finally:
            _end_flow_runs(service)


def _end_flow_runs(worker: Service) -> None:
    """A worker that is stopped kills its flow runs, which leaves them Running. Ended first, they report a crash."""
    with suppress(psutil.NoSuchProcess):
        services = psutil.Process(worker.process.pid).children() if worker.process.poll() is None else []
        runs = [run for process in services for run in process.children()]
        for run in runs:
            run.terminate()
        psutil.wait_procs(runs, timeout=STOP_SECONDS)


def _free(port: int) -> int:
    with socket.socket() as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            listener.bind((LOOPBACK, port))
        except OSError as error:
            raise InputError(
                f"Can't listen on port {port}: {error.strerror}. Choose another with --port or, if a Prefect server "
                f"is there, join it with PREFECT_API_URL=http://{LOOPBACK}:{port}/api."
            ) from None
        return int(listener.getsockname()[1])


def _await_health(server: Service, port: int) -> None:
    deadline = time.monotonic() + START_SECONDS
    with httpx.Client(trust_env=False) as client:
        while time.monotonic() < deadline:
            server.verify()
            with suppress(httpx.HTTPError, psutil.NoSuchProcess):
                # Another program may have taken the port meanwhile, and must not be given the password.
                if any(password.listening(psutil.Process(server.process.pid).children(recursive=True), port)):
                    client.get(f"{password.api_url(port)}/health").raise_for_status()
                    return
            time.sleep(0.1)
    raise MachineError(f"Prefect's server did not answer within {START_SECONDS} s. See {server.log}.")


def _greet(url: str) -> None:
    try:
        with get_client(sync_client=True) as client:
            client.read_flows(limit=1)
    except Exception as error:
        address = urlsplit(url).netloc.rpartition("@")[2] or url
        if isinstance(error, httpx.HTTPStatusError) and error.response.status_code == httpx.codes.UNAUTHORIZED:
            raise MachineError(
                f"The Prefect server at {address} wants a password, and was given none or a wrong one. Set "
                f"{password.CLIENT_VARIABLE} to it. instep sends its own only to a server that you started on this "
                "machine with the same INSTEP_HOME."
            ) from None
        raise MachineError(
            f"The Prefect server at {address} can't be used ({type(error).__name__}). Start it and check "
            "PREFECT_API_URL and its credentials, or unset that to run without a server."
        ) from None
