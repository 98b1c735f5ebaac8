"""The step check: runs the trainings that `experiments` asks for, and returns the diagnosis."""

import contextlib
import shutil
from collections.abc import Collection
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from instep.launch.matching import Matching
from instep.launch.pairs import as_reference, follow
from instep.launch.training import Runner
from instep.records.plan import Plan
from instep.records.setups import Setup, Training
from instep.records.trace import RankTrace
from instep.stepcheck import experiments, obstacles
from instep.stepcheck.comparison import apply_rules
from instep.stepcheck.diagnosis import Diagnosis, diagnose
from instep.stepcheck.experiments import Experiment, Inquiry, Outcome, Question
from instep.stepcheck.measure.samples import count_samples
from instep.stepcheck.measure.walk import measure
from instep.stepcheck.obstacles import Broken, Stopped
from instep.stepcheck.sides import Side

DEFAULT_STEPS = 40
_FOLLOWERS = {Question.ROUNDING: "steps-nudged", Question.ONE_SHARD: "steps-one-shard"}  # of the latest candidate


def check_steps(
    runner: Runner,
    candidate: Setup,
    reference: Setup,
    *,
    steps: int | None = None,
    strict: bool = False,
    allow: Collection[str] = (),
) -> Diagnosis | Stopped:
    driver = _Driver(runner, candidate, reference)
    try:
        outcome = driver.run(Experiment(Question.FIRST, Plan.step_check(steps or DEFAULT_STEPS), Matching()))
        if not isinstance(outcome, Outcome):
            return outcome
        inquiry = Inquiry.after_first_pair(outcome, other_script=reference.title != candidate.title)
        while experiment := experiments.next_experiment(inquiry):
            if not isinstance(outcome := driver.run(experiment), Outcome):
                return outcome
            inquiry = experiments.learn(inquiry, experiment, outcome)
        return diagnose(candidate, reference, inquiry.conclusion(), strict=strict, allow=allow)
    finally:
        for training in driver.trainings:
            shutil.rmtree(training.files.work, ignore_errors=True)
            shutil.rmtree(training.files.written, ignore_errors=True)  # checkpoints of junk
            shutil.rmtree(training.files.objects, ignore_errors=True)


def record_steps(runner: Runner, setup: Setup, steps: int | None = None) -> Training:
    """A pinned run whose trace can be stored. No later run can confirm it, so its kinks are smoothed at once."""
    return _Driver(runner, setup, setup).train_candidate(Plan.step_check(steps or DEFAULT_STEPS).confirming())[0]


def check_steps_against(
    runner: Runner, setup: Setup, accepted: list[RankTrace], *, strict: bool = False, allow: Collection[str] = ()
) -> Diagnosis | Stopped:
    """Tonight's run against a trace from `record_steps`."""
    training = record_steps(runner, setup, accepted[0].facts.budget)
    if stopped := obstacles.of_any_side("candidate", training):
        return stopped
    tonight, stored = _side(training), Side(accepted)
    samples = count_samples(tonight, None)
    comparison = apply_rules(measure(tonight, stored, samples))
    if experiments.may_be_rounding(comparison):
        twin = runner.train("steps-nudged", setup, Plan.load(str(training.files.plan)).nudged())
        if twin.ok:
            noise = measure(_side(twin), tonight, samples).as_noise()
            comparison = apply_rules(measure(tonight, stored, samples, noise=noise))
    return diagnose(setup, None, comparison, strict=strict, allow=allow)


@dataclass
class _Driver:
    runner: Runner
    candidate: Setup
    reference: Setup
    trainings: list[Training] = field(default_factory=list)
    leader: Training | None = None  # the candidate of the latest pair

    def run(self, experiment: Experiment) -> Outcome | Stopped:
        plan, matching = experiment.plan, experiment.matching
        if experiment.question is Question.REPEATABLE:
            self.trainings.append(again := self.runner.train("steps-candidate", self.candidate, plan))
            return Outcome(_side(again) if again.ok else None, None, plan, matching)
        if self.leader and (name := _FOLLOWERS.get(experiment.question)):
            follower, matching = follow(self.runner, name, self.reference, self.leader, plan, matching)
            self.trainings.append(follower)
            if not follower.ok or not follower.traces:
                return Broken("reference", follower)
            return Outcome(None, _side(follower), plan, matching)
        return self._pair(plan, matching)

    def train_candidate(self, plan: Plan) -> tuple[Training, Plan]:
        """Trains it, and again if its accumulation count turns out not to fit the shortened epochs."""
        for _ in range(4):
            self.trainings.append(training := self.runner.train("steps-candidate", self.candidate, plan))
            count = training.ok and experiments.better_accumulation(_side(training), plan.controls.accumulation)
            if not count:
                break
            plan = replace(plan, controls=replace(plan.controls, accumulation=count))
        return training, plan

    def _pair(self, plan: Plan, matching: Matching) -> Outcome | Stopped:
        runner, name, waiting = self.runner, "steps-reference", None
        with contextlib.ExitStack() as started:
            if runner.allocation.devices.kind == "cpu":
                # It imports its framework meanwhile. On GPUs it would take memory that the candidate needs.
                waiting = started.enter_context(runner.start(name, self.reference, as_reference(plan, matching)))
            self.leader, settled = self.train_candidate(plan)
            if stopped := obstacles.of_candidate(self.leader):
                return stopped
            reference, matching = follow(runner, name, self.reference, self.leader, plan, matching, waiting)
        self.trainings.append(reference)
        stopped = obstacles.of_any_side("reference", reference)
        return stopped or Outcome(_side(self.leader), _side(reference), settled, matching)


def _side(training: Training) -> Side:
    def orders(kind: str, rank: int, number: int) -> NDArray[np.int64] | None:
        path = training.files.data(kind, rank, number)
        return np.fromfile(path, dtype=np.int64) if path.exists() else None

    return Side(training.traces, orders)
