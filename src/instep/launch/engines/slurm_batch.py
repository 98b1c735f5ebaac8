"""One batch job: submitting it, asking Slurm about it, and making sure that it never outlives instep."""

import contextlib
import os
import re
import secrets
import shlex
import shutil
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import FailedJobError, FailedSubmissionError

from instep.errors import MachineError
from instep.launch.engines import slurm_node
from instep.launch.engines.slurm_mailbox import Mailbox
from instep.launch.engines.slurm_options import SlurmOptions
from instep.records import store
from instep.records.privacy import make_private_folder
from instep.records.secret_rules import SERVER_PASSWORDS

_ALIVE = ("PENDING", "CONFIGURING", "RUNNING", "SUSPENDED", "RESIZING", "UNKNOWN")
_WORTH_ANOTHER_TRY = ("NODE_FAIL", "BOOT_FAIL", "PREEMPTED")
_SLURMS_LAST_WORD = re.compile(r"\*\*\* (.*?) \*\*\*")
_OF_THE_OUTER_JOB = re.compile(r"(SLURM|SLURMD|SRUN)_(?!CONF|JWT|CLUSTERS)")
# Its input closes however instep ends. It cancels twice, as sbatch may have been under way.
_WATCHDOG = 'read -r word || { scancel --name="$1"; sleep 3; scancel --name="$1"; rm -rf -- "$2"; }'


@dataclass(frozen=True)
class Status:
    state: str
    reason: str = ""

    @property
    def alive(self) -> bool:
        return self.state in _ALIVE

    def __str__(self) -> str:
        return f"{self.state} ({self.reason})" if self.reason not in ("", "None") else self.state


def _ask(*command: str) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    except (subprocess.TimeoutExpired, OSError):
        return ""  # a busy controller has not lost the job
    return done.stdout + done.stderr


def _field(name: str, listing: str) -> str:
    match = re.search(rf"(?:^|\s){name}=(\S+)", listing)
    return match[1] if match else ""


def address_of(node: str) -> str:
    return _field("NodeAddr", _ask("scontrol", "show", "node", node)) or node


@dataclass(frozen=True)
class BatchJob:
    id: str
    folder: Path

    def status(self) -> Status:
        listing = _ask("scontrol", "show", "job", self.id)
        if "Invalid job id" in listing:  # the controller has forgotten it
            recorded = re.match(r"[A-Z_]{4,}", _ask("sacct", "-nXP", "-o", "State", "-j", self.id))
            return Status(recorded[0] if recorded else "ENDED")
        return Status(_field("JobState", listing) or "UNKNOWN", _field("Reason", listing))

    def loss(self) -> MachineError:
        """Why the job has ended or is ending, in Slurm's words."""
        deadline = time.monotonic() + 45
        while (status := self.status()).state in ("RUNNING", "COMPLETING") and time.monotonic() < deadline:
            time.sleep(0.5)
        logs = [path.read_text(errors="replace") for path in sorted(self.folder.glob("*_log.*")) if path.is_file()]
        lines = [line for log in logs for line in log.splitlines() if line.strip() and "submitit INFO" not in line]
        message = f"Slurm job {self.id} ended as {status}."
        if word := _SLURMS_LAST_WORD.search("\n".join(lines)) if status.state != "FAILED" else None:
            message += f" Slurm says: {word[1]}."
        elif lines:
            message += " Its log ends:\n" + "\n".join(lines[-12:])
        elif status.state == "FAILED":
            message += (
                f" It left no log, so its nodes may not see {self.folder.parent}. Set INSTEP_HOME to a shared folder."
            )
        if status.state == "TIMEOUT":
            message += " Raise the engine's `time`."
        return MachineError(message, passing=status.state in _WORTH_ANOTHER_TRY)


@contextlib.contextmanager
def submitted(options: SlurmOptions, ranks_by_node: list[int], *, gpus: bool) -> Iterator[BatchJob]:
    for program in ("sbatch", "srun", "scontrol", "scancel"):
        if not shutil.which(program):
            raise MachineError(f"The engine is slurm, but {program} is not on PATH. Run instep where you submit jobs.")
    name = f"instep-{secrets.token_hex(6)}"
    folder = store.slurm_folder(name)
    make_private_folder(folder)
    for node in range(len(ranks_by_node)):  # a network file system would remember for a while that it was missing
        Mailbox(folder).of_node(node).root.mkdir(parents=True)
    for variable in SERVER_PASSWORDS:  # sbatch would store them with the job. Prefect has read them by now
        os.environ.pop(variable, None)
    if "SLURM_JOB_ID" in os.environ:  # the new job's srun would take this one's memory and cores for its own
        for variable in list(filter(_OF_THE_OUTER_JOB.match, os.environ)):
            os.environ.pop(variable, None)
    watchdog = subprocess.Popen(
        ["sh", "-c", _WATCHDOG, "instep-watchdog", name, str(folder)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    job = None
    try:
        executor = submitit.SlurmExecutor(folder, python=shlex.quote(options.python) if options.python else None)
        executor.update_parameters(job_name=name, **_parameters(options, ranks_by_node, gpus))
        try:
            job = BatchJob(executor.submit(slurm_node.serve, str(folder)).job_id, folder)
        except (FailedJobError, FailedSubmissionError) as error:
            reason = " ".join(str(error).replace("sbatch: error: ", "").splitlines())
            unreachable = "Unable to contact" in reason or "timed out" in reason
            raise MachineError(f"Slurm refused the job: {reason}", passing=unreachable) from None
        yield job
    finally:
        _ask("scancel", f"--name={name}")
        deadline = time.monotonic() + 10
        while job and job.status().state in ("RUNNING", "COMPLETING") and time.monotonic() < deadline:
            time.sleep(0.2)
        shutil.rmtree(folder, ignore_errors=True)
        watchdog.communicate(b"done\n" if job else b"")


def _parameters(options: SlurmOptions, ranks_by_node: list[int], gpus: bool) -> dict[str, Any]:
    cpus = max(ranks_by_node) * options.cpus_per_rank
    extra = {name[2:]: value or True for name, _, value in (option.partition("=") for option in options.sbatch)}
    typed = f"{options.gpu_type}:" if options.gpu_type else ""
    return {
        "partition": options.partition,
        "account": options.account,
        "qos": options.qos,
        "time": options.time,
        "nodes": len(ranks_by_node),
        "ntasks_per_node": 1,
        "cpus_per_task": cpus,
        "gpus_per_node": f"{typed}{options.gpus_per_node}" if gpus and options.gpus_per_node else None,
        "wckey": None,
        "stderr_to_stdout": True,
        "setup": [
            f"{{ {line}\n}} || {{ echo {shlex.quote(f'This set-up line failed: {line}')}; exit 1; }}"
            for line in options.setup
        ],
        "srun_args": [f"--cpus-per-task={cpus}", "--kill-on-bad-exit=1", "--export=ALL", *options.srun],
        # submitit asks for a warning before the time limit, to requeue on. This signal does nothing.
        "additional_parameters": {"signal": "URG@0", "no-requeue": True, **extra},
    }
