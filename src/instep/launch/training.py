"""One training, from its start to its last process's end."""

import json
import re
import secrets
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from instep.errors import MachineError
from instep.launch import environment, kept, keras_crashes, refusals
from instep.launch.concealing import conceal_files
from instep.launch.engines.base import Allocation, Job, JobSpec
from instep.launch.software import interpreter
from instep.launch.watch import Ending, Watch
from instep.records.folders import TrainingFolder, write_whole
from instep.records.guarding import Guarding
from instep.records.plan import Plan
from instep.records.results import CheckResult, Finding, Verdict
from instep.records.setups import Devices, Setup, Training
from instep.records.store import CaseFolder
from instep.records.versions import outside_the_range

_FULL_RUN = Plan()
_PROGRESS_SECONDS = 10.0
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|MemoryError|ResourceExhausted")


@dataclass
class Runner:
    """Devices to train on, and a folder for what the trainings leave."""

    allocation: Allocation
    folder: CaseFolder
    progress: Callable[[str], None] = lambda _: None
    cancelled: Callable[[], bool] = lambda: False
    remarks: list[str] = field(default_factory=list)  # for the report
    started: list["Running"] = field(default_factory=list)
    attend: Callable[["Running"], Training] = lambda running: running.follow()  # a flow makes this a task run
    indifferent: list[Setup] = field(default_factory=list)  # to a warm start, as a cold one has shown
    ran_on: Devices = field(init=False)  # what the candidate's ranks really used

    def __post_init__(self) -> None:
        self.ran_on = replace(self.allocation.devices, backend="")
        if why := self.ran_on.why_no_gpus:
            self.remark(f"The GPUs were not used: {why}.")

    def remark(self, remark: str) -> None:
        if remark not in self.remarks:
            self.remarks.append(remark)

    def train(self, name: str, setup: Setup, plan: Plan = _FULL_RUN) -> Training:
        with self.start(name, setup, plan) as running:
            return running.wait()

    @contextmanager
    def start(
        self, name: str, setup: Setup, plan: Plan = _FULL_RUN, files: TrainingFolder | None = None
    ) -> Iterator["Running"]:
        """Starts a training, and ends it on leaving the block."""
        if self.cancelled():
            raise MachineError("The run was cancelled.")
        files = files or self.folder.training(name)
        files.output.mkdir()
        (files.work / "data").mkdir(parents=True)
        # Not in the run's folder: sockets are made there, and their paths can't be long.
        temporary = Path(tempfile.gettempdir()) / f"instep-{secrets.token_hex(4)}"
        plan = replace(
            plan,
            folder=str(files.root),
            temporary=str(temporary),
            ranks=setup.ranks,
            force_ranks=setup.force_ranks,
            layout="command" if setup.command else "ranks",
            seed=setup.seed,
            steps=plan.steps or setup.max_steps,
            gpu=self.allocation.devices.kind == "gpu",
            trackers=setup.trackers and not plan.controls.pinned_weights,
        )
        write_whole(files.plan, json.dumps(asdict(plan)))
        processes = environment.processes(setup, plan, self.allocation)
        nodes = len({process.node for process in processes})
        seen = [setup.cwd, self.folder.root, *([setup.script.parent] if setup.script else [])]
        spec = JobSpec(
            processes=processes,
            files=files,
            temporary=temporary,
            guard=setup.guard,
            one_machine=nodes == 1,
            trackers=plan.trackers,
            warm=self._warm_start(setup, plan),
            container=setup.container and setup.container.with_mounts(*seen),
            interpreter=interpreter(setup),
            gpus=plan.gpu,
        )
        job = self.allocation.start(spec)
        watch = Watch(files, len(processes), launchers=bool(setup.command))
        running = Running(self, name, setup, plan, files, job, watch)
        self.started.append(running)
        try:
            yield running
        finally:
            running.stop()

    def _warm_start(self, setup: Setup, plan: Plan) -> int | None:
        """For the step check's further experiments. A full run always starts as the user's own would."""
        if plan.controls.pinned_weights and any(map(setup.is_but_for_its_ranks, self.indifferent)):
            return hash((setup.python, setup.cwd, *setup.env.items()))
        return None


@dataclass
class Running:
    runner: Runner
    name: str
    setup: Setup
    plan: Plan
    files: TrainingFolder
    job: Job
    watch: Watch
    partner: "Running | None" = None  # with which it takes turns
    meanwhile: Callable[[], None] = lambda: None  # called with each report of progress
    _ending: Ending | None = None
    _unconcealed: dict[int, bytes] | None = None

    def stop(self) -> dict[int, bytes]:
        """Ends the processes and takes the secrets out of their files. Returns the logs that held any."""
        try:
            self.job.stop()
        finally:
            if self._unconcealed is None:
                self._unconcealed = conceal_files(self.files, self.setup.ranks, self.setup.concealer)
        return self._unconcealed

    def wait(self) -> Training:
        return self.runner.attend(self)

    def follow(self) -> Training:
        """Watches the processes to their end."""
        self.runner.progress(f"{self.name}: training on {count_ranks(self.setup.ranks)}")
        started = reported = time.monotonic()
        guarding = None
        while (ending := self._poll()) is None:
            now = time.monotonic()
            if self.runner.cancelled():
                raise MachineError("The run was cancelled.")
            if self.setup.timeout and now - started > self.setup.timeout:
                ending = self.watch.timed_out(self.setup.timeout)
                break
            self.job.verify()
            refusals.require_guard(guarding := guarding or Guarding.read(self.files))
            if now - reported > _PROGRESS_SECONDS:
                self.runner.progress(f"{self.name}: step {self.watch.steps} after {now - started:.0f} s")
                self.meanwhile()
                reported = now
            time.sleep(max(0.04 if now - started < 10 else 0.2, self.plan.pause / 2))
        seconds, concealer = time.monotonic() - started, self.setup.concealer
        training = Training(
            setup=self.setup,
            files=self.files,
            given=self.runner.allocation.devices,
            status=ending.status,
            seconds=seconds,
            message=concealer.excerpt(ending.message),
            log=concealer.excerpt(ending.log),
            killed=ending.killed,
            unconcealed=self.stop(),
            refused=[concealer.text(path) for path in refusals.refused_paths(self.files)],
        )
        if training.status == "crashed" and (reason := refusals.blame(self.files, self.setup.cwd, training.log)):
            training.status, training.message = "refused", concealer.text(reason)
        elif training.refused:
            self.runner.remark(refusals.remark(training.refused))
        self._note_what_it_ran_on(training)
        if self._is_indifferent(training):
            self.runner.indifferent.append(self.setup)
        for path in kept.publish(self.files):
            self.runner.remark(f"{path} changed during the training, whose own version stays in {self.files.written}.")
        return training

    def _poll(self) -> Ending | None:
        if self.partner:  # whose end this one must learn of, or it would rest for ever
            self.partner.job.verify()
            if (theirs := self.partner._poll()) and theirs.status not in ("finished", "budget"):
                return theirs
        self._ending = self._ending or self.watch.poll(wait_for_exit=not self.plan.controls.pinned_weights)
        if self._ending and self.plan.shifts:
            self.files.say_shifts_worked(sys.maxsize)
        return self._ending

    def _note_what_it_ran_on(self, training: Training) -> None:
        if not any(trace.steps for trace in training.traces):
            return
        if not (self.plan.is_reference or "reference" in self.name):
            self.runner.ran_on = training.devices
        header = training.traces[0].header  # other libraries import frameworks that the script never uses
        used = {name: version for name, version in header.versions.items() if header.is_keras or name == "torch"}
        for remark in outside_the_range(used):
            self.runner.remark(remark)

    def _is_indifferent(self, training: Training) -> bool:
        """To a warm start."""
        if not self.plan.controls.pinned_weights or self.setup.command or self.files.messages("cold"):
            return False
        # One that broke may not have come as far as what would tell.
        return training.ok and bool(training.traces) and not training.is_keras


def count_ranks(ranks: int) -> str:
    return "1 process" if ranks == 1 else f"{ranks} ranks"


def broken(check: str, side: str, training: Training) -> CheckResult:
    """The result of a check whose training did not end well."""
    where = f"Logs: {training.files.root}"
    if training.status == "refused":
        note = Finding(cause="write-refused", stage="control", severity="note", message=training.message)
        summary = f"{training.setup.title}: instep's guard stopped the {side}, through no fault of the script"
        return CheckResult(check=check, verdict=Verdict.INCONCLUSIVE, summary=summary, findings=[note], details=[where])
    if known := keras_crashes.recognise(training):
        summary = f"{training.setup.title}: the {side} runs into a known fault of Keras"
        return CheckResult(check=check, verdict=Verdict.FAIL, summary=summary, findings=[known], details=[where])
    if training.status == "diverged":
        finding = Finding(
            cause="ranks-diverge",
            stage="control",
            step=min((trace.steps[-1].step + 1 if trace.steps else 0 for trace in training.traces), default=0),
            ranks=[trace.header.rank for trace in training.traces],
            message=f"{training.message}\n{training.log}",
            hint="Every rank must make the same collective calls in the same order: give each the same number of "
            "batches, and reduce a value across the ranks before you branch or stop on it.",
        )
        summary = f"{training.setup.title}: the {side}'s ranks diverge"
        return CheckResult(check=check, verdict=Verdict.FAIL, summary=summary, findings=[finding], details=[where])
    details = [where]
    if training.killed or _OUT_OF_MEMORY.search(training.log):
        details[:0] = [_TOO_BIG] * (side == "reference") + [_ADDED_MEMORY] * (check == "steps")
    summary = f"The {side} ({training.setup.title}) broke. {training.message}"
    return CheckResult(check=check, verdict=Verdict.ERROR, summary=summary, log=training.log, details=details)


_ADDED_MEMORY = (
    "The step check needs more memory than the script alone. It keeps a second copy of the trained weights, and trains "
    "in float32, which doubles half-precision tensors. A smaller batch or fewer layers will show the same faults."
)
_TOO_BIG = (
    "The global batch doesn't fit on the reference's device. Give the check arguments of its own for a smaller batch "
    "or model (after SCRIPT, or `steps: {args: [...]}` in a suite), or spread the reference over several ranks "
    "(--reference-ranks, or `reference: {ranks: N}`)."
)
