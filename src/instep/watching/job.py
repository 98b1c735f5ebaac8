"""Runs the user's real job: with its own input, output and signals, and nothing between it and the machine."""

import os
import signal
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from instep.errors import InputError
from instep.probe import boot
from instep.records.looks import WATCH_VARIABLE, Orders

POLL_SECONDS = 1.0
_WITNESS_SECONDS = 0.5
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

    with _passing_signals_to(job):
        while True:
            with suppress(subprocess.TimeoutExpired):
                return job.wait(POLL_SECONDS)
            meanwhile()


@contextmanager
def _passing_signals_to(job: "subprocess.Popen[bytes]") -> Iterator[None]:
    """Only those that the job has not had too, as it has where a terminal or Slurm signals the whole group.

    An idle child tells which is which: it ends on any of them.
    """
    witness = _start_witness()

    def pass_on(number: int, _: object) -> None:
        nonlocal witness
        try:
            witness.wait(_WITNESS_SECONDS)
        except subprocess.TimeoutExpired:
            job.send_signal(number)
        else:
            with suppress(OSError):
                witness = _start_witness()

    heeded = (number for number in _PASSED_ON if signal.getsignal(number) != signal.SIG_IGN)
    before = {number: signal.signal(number, pass_on) for number in heeded}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        with witness:
            witness.kill()


def _start_witness() -> "subprocess.Popen[bytes]":
    return subprocess.Popen(["/bin/sh", "-c", "trap exit QUIT; read -r _"], stdin=subprocess.PIPE)
