"""instep up [SUITE...]"""

import argparse
import os
import shlex
import signal
import sys
import time
from contextlib import nullcontext
from typing import TYPE_CHECKING

from instep.errors import InputError, MachineError
from instep.records.secrets import conceal_text

if TYPE_CHECKING:
    from instep.server.deploy import Registered


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("suites", nargs="*", metavar="SUITE", help="default: suite.yaml if it is here, or else demo")
    parser.add_argument("--port", type=int, default=4200, help="the server's, on loopback (%(default)s; 0: any)")
    parser.add_argument("--pool", default="instep", metavar="NAME", help="the work pool's name (%(default)s)")


def run(options: argparse.Namespace) -> int:
    from instep.cases.run import ready_suite

    if not 0 <= options.port < 2**16:
        raise InputError(f"--port must be from 0 to 65535, not {options.port}.")
    suites = list(map(ready_suite, options.suites or ["suite.yaml" if os.path.isfile("suite.yaml") else "demo"]))

    from instep.server import password, services

    # isort: split
    from httpx import HTTPError
    from prefect.exceptions import PrefectException
    from prefect.settings import get_current_settings
    from pydantic import ValidationError

    from instep.server.deploy import register

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.default_int_handler)
    print("Starting...", file=sys.stderr, flush=True)
    try:
        with (
            services.connected(lasting=True, port=options.port) as server,
            services.serving() if server else nullcontext(False) as is_alone,
        ):
            registered = register(suites, options.pool, is_alone=is_alone)
            for warning in (warning for each in registered for warning in each.warnings):
                print(f"instep: {warning}", file=sys.stderr)
            with services.worker(options.pool, [each.names.queue for each in registered]) as worker:
                settings = get_current_settings()
                address = str(settings.api.url).removesuffix("/api") if server else settings.ui_url
                url = conceal_text(str(settings.api.url))
                own = password.own_server(str(settings.api.url))
                advice, login = _how_to_log_in(own.password) if own else ([], "")
                print(
                    f"UI: {conceal_text(str(address))}",
                    *advice,
                    *(_how_it_runs(each, f"PREFECT_API_URL={url} {login}prefect") for each in registered),
                    f"The worker's log is {worker.log}. Ctrl-C stops {'everything' if server else 'the worker'}.",
                    sep="\n",
                    flush=True,
                )
                while True:
                    for service in filter(None, (server or own, worker)):
                        service.verify()
                    time.sleep(0.5)
    except (HTTPError, PrefectException, ValidationError) as error:
        raise MachineError(f"Prefect refused the deployments: {error}") from None
    except KeyboardInterrupt:
        return 0


def _how_it_runs(registered: "Registered", prefect: str) -> str:
    path, schedule = registered.suite.path, registered.suite.settings.schedule
    nightly, on_demand = (f"validate/{registered.names.deployment(kind)}" for kind in ("nightly", "on-demand"))
    when = f'{nightly} runs {path} at "{schedule.cron}" ({schedule.timezone})'
    if not registered.is_scheduled:
        when = f"{nightly} is switched off in the UI, so {path} has no nightly run"
    return f"{when}. To run it now:\n  {prefect} deployment run {on_demand} --watch"


def _how_to_log_in(secret: str) -> tuple[list[str], str]:
    """Lines of advice, and what goes before a `prefect` command. Neither holds the password: output gets logged."""
    from instep.server import password

    if secret != password.password_on_file():
        variable = password.CLIENT_VARIABLE
        return [f"It asks for the password in your Prefect settings. The prefect command reads it from {variable}."], ""
    show = f"cat {shlex.quote(str(password.password_file()))}"
    return [f"It asks for a password. Paste the whole line that this prints: {show}"], (
        f'{password.CLIENT_VARIABLE}="$({show})" '
    )
