"""What a Slurm job runs on each of its nodes: it starts and stops trainings there, as instep orders."""

import contextlib
import os
import re
import signal
import sys
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from instep import __version__
from instep.launch.engines import hardware
from instep.launch.engines.base import JobSpec, Process
from instep.launch.engines.local import LocalJob, free_port
from instep.launch.engines.slurm_mailbox import Key, Mailbox

# Should the machine that runs instep die, nobody is left to cancel the job.
SILENCE_SECONDS = 180.0

# These describe the one task per node that runs this module. A rank gets its own, as if srun had started it.
_OF_THIS_TASK = re.compile(r"SLURM_(STEP_)?(PROCID|LOCALID|NTASKS|NPROCS|NUM_TASKS|N?TASKS_PER_NODE)$|SUBMITIT_|PMIX?_")
_OF_A_RANK = {
    "SLURM_PROCID": "RANK",
    "SLURM_LOCALID": "LOCAL_RANK",
    "SLURM_NTASKS": "WORLD_SIZE",
    "SLURM_NPROCS": "WORLD_SIZE",
    "SLURM_NTASKS_PER_NODE": "LOCAL_WORLD_SIZE",
    "SLURM_NNODES": "GROUP_WORLD_SIZE",
    "SLURM_JOB_NUM_NODES": "GROUP_WORLD_SIZE",
}


def serve(folder: str) -> None:
    mailbox, node, key = Mailbox(Path(folder)), int(os.environ["SLURM_PROCID"]), Key()
    own = mailbox.of_node(node)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # submitit would ignore it
    for name in [name for name in os.environ if _OF_THIS_TASK.match(name)]:
        del os.environ[name]
    about = {
        "name": os.environ["SLURMD_NODENAME"],
        "version": __version__,
        "processor": hardware.processor_name(),
        # Unless the cluster confines devices, a job without any sees those of other jobs.
        "may_have_gpus": bool(os.environ.get("SLURM_STEP_GPUS")) and hardware.may_have_gpus(),
        "gpus": [asdict(gpu) for gpu in hardware.visible_gpus()],
        "key": key.public,
    }
    own.post("about", about)
    jobs: dict[str, LocalJob] = {}
    beat, heard, ordered = None, time.monotonic(), time.monotonic()
    try:
        while True:
            if sealed := own.take("order"):
                own.post("reply", {"result": _obey(jobs, **key.unseal(sealed))})
                ordered = time.monotonic()
            if time.monotonic() - heard > 10 and beat != (beat := mailbox.read("heartbeat")):
                heard = time.monotonic()
            if time.monotonic() - heard > SILENCE_SECONDS:  # after that look, as Slurm may have suspended the job
                sys.exit(f"No word from instep for {SILENCE_SECONDS:g} s, so the job ends.")
            for job in jobs.values():
                job.verify()
            time.sleep(min(1.0, 0.05 + (time.monotonic() - ordered) / 20))  # orders come in bursts
    finally:
        with contextlib.suppress(OSError):
            if mailbox.root.exists():
                mailbox.post("leaving", node)
        for job in jobs.values():
            job.stop()


def _obey(jobs: dict[str, LocalJob], verb: str, training: str = "", **details: Any) -> int | None:
    if verb == "port":
        return free_port()
    if verb == "start":
        spec = JobSpec.from_json(details["spec"])
        jobs[training] = LocalJob(replace(spec, processes=list(map(_adapted, spec.processes))))
    elif training in jobs:
        jobs.pop(training).stop()
    return None


def _adapted(process: Process) -> Process:
    env = {name: process.env[source] for name, source in _OF_A_RANK.items() if source in process.env}
    return replace(process, env=env | process.env)
