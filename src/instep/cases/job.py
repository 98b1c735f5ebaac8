"""The devices that one case holds, and its trainings on them."""

import shutil
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Self

from instep.cases import provenance
from instep.cases.run import Run
from instep.errors import InputError
from instep.gates import full_runs, histories, repeating
from instep.launch import pairs, preflight
from instep.launch.engines.survey import Software
from instep.launch.training import Runner
from instep.records.looks import Orders
from instep.records.plan import Plan
from instep.records.results import CheckResult
from instep.records.setups import Training
from instep.render import watch
from instep.suite.cases import Case
from instep.watching.rules import Fault
from instep.watching.watcher import Watcher


class CaseJob:
    def __init__(self, run: Run, case: Case, progress: Callable[[str], None] = lambda _: None) -> None:
        """Returns once the devices are held. Leaving its `with` block gives them back."""
        self.case, self.concealer = case, case.concealer
        self.watched: CheckResult | None = None  # if the watch of the candidate's full run has found anything
        self._held = ExitStack()
        allocation = self._held.enter_context(
            run.engine(progress).provision(
                case.ranks,
                case.sides,
                cpu=run.cpu,
                require_gpus=run.suite.settings.require_gpus,
                alone=bool(case.checks.speed),
            )
        )
        self.runner = Runner(allocation, run.folder.case(case.name), progress, run.stopped.is_set)
        self._largest = replace(max(case.sides, key=lambda side: side.ranks), ranks=case.ranks)
        # A proof costs an import of the framework, so cases on the same ranks and software share one.
        self._proofs = {} if run.on_cluster else run.proofs  # there, each case may get other nodes
        self._proof_key = (Software.of(self._largest), tuple(allocation.slots))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._held:
            for started in self.runner.started:
                shutil.rmtree(started.files.work, ignore_errors=True)

    @property
    def needs_preflight(self) -> bool:
        return self.case.ranks > 1 and self._proof_key not in self._proofs

    def needs_reference(self, candidate: Training) -> bool:
        return candidate.ok and self.case.reference is not None and self.case.full.uses_reference()

    @property
    def needs_repeats(self) -> bool:
        options = self.case.full
        return bool(options.speed or (options.accuracy and len(options.seeds) > 1))

    def preflight(self) -> list[str]:
        with self.concealer.errors():
            training = preflight.train(self.runner, self._largest)
            lines = self._proofs[self._proof_key] = preflight.judge_training(training)
        for line in lines:
            self.runner.progress(line)
        return lines

    def train_candidate(self) -> Training:
        plan = Plan(is_followed=self.case.reference is not None, is_watched=self.case.candidate.ranks > 1)
        plan = replace(plan, is_timed=self.case.full.speed is not None)
        with self.concealer.errors(), self.runner.start("candidate", self.case.candidate, plan) as running:
            watcher = Watcher(Orders.within(running.files))
            running.meanwhile = lambda: watcher.report(self._tell)
            training = running.wait()
        watcher.report(self._tell, finally_=True)
        for reason in watcher.orders.reasons_to_give_up():
            self.runner.remark(self.concealer.text(f"The watch of the full run broke off: {reason}"))
        if watcher.faults:
            found = watch.as_result(watcher, training.setup.title, self.case.allow)
            self.watched = replace(self.concealer.record(found), case=self.case.name, seconds=0.0)
        return training

    def _tell(self, fault: Fault) -> None:
        if (finding := watch.as_finding(fault)).cause not in self.case.allow:
            headline = finding.message.partition("\n")[0]
            self.runner.progress(f"candidate: at step {finding.step:,}: {headline} ({finding.cause})")

    def train_reference(self, candidate: Training) -> Training:
        if self.case.reference is None:
            raise InputError(f"The case {self.case.name} has `reference: none`, so there is none to train.")
        with self.concealer.errors():
            return pairs.train_reference(self.runner, self.case.reference, candidate)

    def repeat(self, candidate: Training, reference: Training | None) -> full_runs.FullRuns:
        with self.concealer.errors():
            return repeating.repeat(self.runner, full_runs.FullRuns.of(self.case.full, candidate, reference))

    def collect(
        self, candidate: Training, reference: Training | None, repeats: full_runs.FullRuns | None
    ) -> histories.Histories:
        with self.concealer.errors():
            runs = repeats or full_runs.FullRuns.of(self.case.full, candidate, reference)
            return histories.collect(runs, self.runner.folder)

    def imported(self) -> set[str]:
        """The user's own files that the candidate's trainings have imported."""
        own = (each for each in self.runner.started if each.setup.title == self.case.candidate.title)
        return {file for each in own for file in each.files.imported()}

    def about(self) -> dict[str, Any]:
        """For the result: what it ran on."""
        proof = {"preflight": self._proofs[self._proof_key]} if self._proof_key in self._proofs else {}
        versions = provenance.of_frameworks((each.name, each.files) for each in self.runner.started)
        return {"devices": provenance.of_devices(self.runner.ran_on), **proof, "versions": versions}
