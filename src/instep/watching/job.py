"""Runs the user's real job: with its own input, output and signals, and nothing between it and the machine."""

import os
import signal
import subprocess
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from instep.errors import InputError
from instep.probe import boot
from instep.records.looks import WATCH_VARIABLE, Orders

POLL_SECONDS = 1.0
# Schedulers send these so that a job saves a checkpoint.
_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


def run_job(command: Sequence[str], orders: Orders, meanwhile: Callable[[], None]) -> int:
    """Returns its exit status. If this process is killed, the job goes on."""
    search_path = os.pathsep.join(filter(None, [str(Path(boot.__file__).parent), os.environ.get("PYTHONPATH")]))
    env = os.environ | {"PYTHONPATH": search_path, WATCH_VARIABLE: orders.to_json()}
    try:
        job = subprocess.Popen(command, env=env, close_fds=False)  # MPI's launchers hand their ranks a descriptor
    except OSError as error:
        raise InputError(
            f"Can't start {command[0]}: {error.strerror}. Give the whole command, as in "
            "`instep watch -- torchrun --nproc-per-node 2 train.py`."
        ) from None

    def pass_on(number: int, _: object) -> None:
        if not (number in (signal.SIGINT, signal.SIGQUIT) and _is_in_the_foreground()):  # the job has had that key too
            job.send_signal(number)

    before = {number: signal.signal(number, pass_on) for number in _PASSED_ON}
    try:
        while True:
            with suppress(subprocess.TimeoutExpired):
                return job.wait(POLL_SECONDS)
            meanwhile()
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _is_in_the_foreground() -> bool:
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
