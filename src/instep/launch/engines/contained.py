"""Runs a node's supervisor inside a container, and sees to it that the container ends when our own input closes.

Run as a script, like the supervisor. The job travels on through the container's input, so that neither the runtime's
command nor its records hold a secret.
"""

import contextlib
import json
import os
import re
import select
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

sys.path.append(str(Path(__file__).parents[3]))

from instep.errors import MachineError
from instep.launch import descendants
from instep.launch.engines import runtimes
from instep.launch.engines.base import JobSpec
from instep.launch.guards import mounts
from instep.records.containers import Container
from instep.records.folders import write_whole

_ENDING_SECONDS = 20
_COLOURS = re.compile(r"\x1b\[[\d;]*m")
# Some runtimes pass no variable on, and these say what the node has been given.
_OF_THE_NODE = re.compile(r"(CUDA|HIP|ROCR)_VISIBLE_DEVICES$|CUDA_DEVICE_ORDER$|SLURMD?_")
_SUPERVISE = (
    "import runpy, sys\n"
    "if sys.version_info < (3, 10): sys.exit('instep needs Python 3.10 or later, and this is ' + sys.version[:6])\n"
    "runpy.run_path(sys.argv[1], run_name='__main__')"
)


def contain(job: JobSpec, container: Container, lifeline: int) -> None:
    descendants.adopt_orphans()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit(1))
    job.temporary.mkdir(mode=0o700, exist_ok=True)
    try:
        _run(job, container, lifeline)
    except MachineError as error:
        write_whole(job.files.message("unstarted", job.processes[0].number), json.dumps(str(error)))
        select.select([lifeline], [], [])
    finally:
        descendants.end_own([])
        shutil.rmtree(job.temporary, ignore_errors=True)
        mounts.tidy(job.files)


def _run(job: JobSpec, container: Container, lifeline: int) -> None:
    package = Path(__file__).parents[2]
    program = [job.interpreter, "-I", "-S", "-c", _SUPERVISE, str(Path(__file__).with_name("supervisor.py"))]
    command = runtimes.command(container.with_mounts(package), program, job.temporary, gpus=job.gpus)
    of_the_node = {name: value for name, value in os.environ.items() if _OF_THE_NODE.match(name)}
    processes = [replace(process, env=of_the_node | process.env) for process in job.processes]
    order = json.dumps(replace(job, processes=processes, container=None).to_json()).encode() + b"\n"
    log = job.temporary / f"runtime-{processes[0].number}.log"
    with log.open("w+b") as output:
        runtime = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, stderr=output, cwd="/")
        try:
            if _has_ended_by_itself(runtime, order, lifeline):
                output.seek(0)
                lines = _COLOURS.sub("", output.read().decode(errors="replace")).strip().splitlines()
                said = " ".join(dict.fromkeys(map(str.strip, lines[-4:])))[-800:]
                raise MachineError(
                    f"{command[0]} could not run {job.interpreter} in {container.image}, and ended with status "
                    f"{runtime.returncode}: {said or 'no output'}"
                )
        finally:
            if not _ends_well(runtime):
                runtimes.remove(container, job.temporary)


def _has_ended_by_itself(runtime: "subprocess.Popen[bytes]", order: bytes, lifeline: int) -> bool:
    assert runtime.stdin
    pipe = runtime.stdin.fileno()
    os.set_blocking(pipe, False)  # nothing reads it while an image is fetched
    while runtime.poll() is None:
        closed, writable, _ = select.select([lifeline], [pipe] * bool(order), [], 0.1)
        if closed:
            return False
        with contextlib.suppress(BrokenPipeError):
            order = order[os.write(pipe, order) :] if writable else order
    return True


def _ends_well(runtime: "subprocess.Popen[bytes]") -> bool:
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    with contextlib.suppress(subprocess.TimeoutExpired):
        runtime.communicate(timeout=_ENDING_SECONDS)
    runtime.kill()
    return runtime.wait() == 0


if __name__ == "__main__":
    if (line := sys.stdin.buffer.readline()).endswith(b"\n"):
        spec = JobSpec.from_json(json.loads(line))
        assert spec.container
        contain(spec, spec.container, sys.stdin.fileno())
