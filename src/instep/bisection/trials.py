"""One commit's training, and what it says about that commit."""

import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Literal

from instep.bisection.work_tree import WorkTree
from instep.errors import InputError
from instep.launch.engines.local import LocalEngine
from instep.launch.software import check_startable
from instep.launch.training import Runner
from instep.records.changes import Commit
from instep.records.results import Verdict
from instep.records.setups import Devices, Setup
from instep.records.store import RunFolder
from instep.records.trace import RankTrace
from instep.runs.repository import GitError
from instep.stepcheck import obstacles
from instep.stepcheck.diagnosis import Diagnosis
from instep.stepcheck.obstacles import Stopped
from instep.stepcheck.rules.other_samples import OtherSamples
from instep.stepcheck.stored import add_operations, check_steps_against, record_steps

UNCOMMITTED = Commit("", "", "")


class State(StrEnum):
    SAME = "same"
    CHANGED = "changed"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class Unfit:
    """Why a commit was not trained, or why its training doesn't count."""

    reason: Literal["not-checked-out", "not-startable", "todays-code"]
    detail: str


@dataclass(frozen=True)
class Trial:
    commit: Commit
    against: Commit
    ending: Diagnosis | Stopped | Unfit

    @property
    def state(self) -> State:
        if not isinstance(self.ending, Diagnosis) or self.ending.verdict == Verdict.INCONCLUSIVE:
            return State.SKIPPED
        return State.SAME if self.ending.verdict == Verdict.PASS else State.CHANGED


@dataclass(frozen=True)
class Standard:
    """A commit that others are compared with, and its trace."""

    commit: Commit
    traces: list[RankTrace]


@dataclass(kw_only=True)
class Trials:
    tree: WorkTree
    setup: Setup  # in the user's checkout
    folder: RunFolder
    cpu: bool = False
    share_gpu: bool = False
    steps: int | None = None
    strict: bool = False
    allow: Collection[str] = ()
    tell: Callable[[Trial], None] = lambda _: None
    made: list[Trial] = field(default_factory=list)
    unversioned: set[str] = field(default_factory=set)
    remarks: list[str] = field(default_factory=list)
    devices: Devices | None = None

    def standard(self, commit: Commit) -> Standard | Trial:
        """The trial, if the commit can't serve. One that differs from its own trace would blame any other."""
        traces: list[RankTrace] = []

        def twice(runner: Runner, setup: Setup) -> Diagnosis | Stopped:
            training = record_steps(runner, setup, self.steps)
            if stopped := obstacles.of_candidate(training):
                return stopped
            ending = self._against(training.traces, runner, setup)
            if isinstance(ending, Diagnosis) and ending.verdict == Verdict.PASS:
                add_operations(runner, training)
                traces.extend(training.traces)
            return ending

        trial = self._try(commit, commit, twice)
        return Standard(commit, traces) if trial.state == State.SAME else trial

    def compare(self, commit: Commit, standard: Standard) -> Trial:
        return self._try(commit, standard.commit, lambda runner, setup: self._against(standard.traces, runner, setup))

    def _against(self, traces: list[RankTrace], runner: Runner, setup: Setup) -> Diagnosis | Stopped:
        """Other samples than a repeatable commit's are a change, where the nightly must leave them undecided."""
        ending = check_steps_against(runner, setup, traces, strict=self.strict, allow=self.allow)
        if not isinstance(ending, Diagnosis) or OtherSamples.cause in self.allow:
            return ending
        others = [found for found in ending.undecided if isinstance(found, OtherSamples)]
        return replace(ending, faults=[*others], undecided=[]) if others else ending

    def _try(self, commit: Commit, against: Commit, train: Callable[[Runner, Setup], Diagnosis | Stopped]) -> Trial:
        self.made.append(trial := Trial(commit, against, self._ending(commit, train)))
        self.tell(trial)
        return trial

    def _ending(
        self, commit: Commit, train: Callable[[Runner, Setup], Diagnosis | Stopped]
    ) -> Diagnosis | Stopped | Unfit:
        setup = self.tree.setup_for(self.setup)
        try:
            self.tree.check_out(commit.id or None)
            check_startable(setup)
        except (GitError, OSError) as error:
            return Unfit("not-checked-out", str(error))
        except InputError as error:
            return Unfit("not-startable", str(error).replace(f"{self.tree.top}/", ""))
        with self._runner(commit) as runner:
            ending = train(runner, setup)
        imported = {file for started in runner.started for file in started.files.imported()}
        self.unversioned.update(self.tree.unversioned(imported))
        todays = self.tree.todays_code(imported)
        return Unfit("todays-code", todays[0]) if todays else ending

    @contextmanager
    def _runner(self, commit: Commit) -> Iterator[Runner]:
        """A new one for each commit, since a warm start that suits one may not suit the next."""
        engine, folder = LocalEngine(share_gpu=self.share_gpu), self.folder.case(commit.short or "uncommitted")
        with engine.provision(self.setup.ranks, [self.setup], cpu=self.cpu) as allocation:
            yield (runner := Runner(allocation, folder, remarks=self.remarks))
        self.devices = runner.ran_on if runner.ran_on.backend else self.devices or runner.ran_on
        for started in runner.started:
            for junk in (started.files.work, started.files.written, started.files.objects):
                shutil.rmtree(junk, ignore_errors=True)
