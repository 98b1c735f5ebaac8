"""instep up [SUITE]"""

import argparse
import os
import signal
import sys
import time

from instep.errors import InputError, MachineError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("suite", nargs="?", metavar="SUITE", help="default: suite.yaml if it is here, or else demo")
    parser.add_argument("--port", type=int, default=4200, help="the server's, on loopback (%(default)s; 0: any)")
    parser.add_argument("--pool", default="instep", metavar="NAME", help="the work pool's name (%(default)s)")


def run(options: argparse.Namespace) -> int:
    from instep.cases.run import ready_suite

    if not 0 <= options.port < 2**16:
        raise InputError(f"--port must be from 0 to 65535, not {options.port}.")
    suite = ready_suite(options.suite or ("suite.yaml" if os.path.isfile("suite.yaml") else "demo"))

    from instep.server import services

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
        with services.connected(lasting=True, port=options.port) as server:
            for warning in register(suite, options.pool):
                print(f"instep: {warning}", file=sys.stderr)
            with services.worker(options.pool) as worker:
                settings, schedule = get_current_settings(), suite.settings.schedule
                address = str(settings.api.url).removesuffix("/api") if server else settings.ui_url
                print(
                    f"UI: {address}",
                    f'validate/nightly runs {suite.path} at "{schedule.cron}" ({schedule.timezone}). To run it now:',
                    f"  PREFECT_API_URL={settings.api.url} prefect deployment run validate/on-demand --watch",
                    f"The worker's log is {worker.log}. Ctrl-C stops {'everything' if server else 'the worker'}.",
                    sep="\n",
                    flush=True,
                )
                while True:
                    for service in filter(None, (server, worker)):
                        service.verify()
                    time.sleep(0.5)
    except (HTTPError, PrefectException, ValidationError) as error:
        raise MachineError(f"Prefect refused the deployments: {error}") from None
    except KeyboardInterrupt:
        return 0
