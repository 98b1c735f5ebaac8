"""The trainings of one experiment: a candidate, under the controls that it bears, and the reference that follows it."""

import contextlib
import shutil
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from instep.launch.matching import Matching
from instep.launch.pairs import follow, start_reference
from instep.launch.training import Runner
from instep.records.plan import Plan
from instep.records.setups import Setup, Training
from instep.stepcheck import fallbacks, obstacles
from instep.stepcheck.inquiry import Experiment, Outcome, Question
from instep.stepcheck.layouts.assembly import assembled_pair
from instep.stepcheck.obstacles import Broken, Stopped
from instep.stepcheck.sides import Side

DEFAULT_STEPS = 40
_MOST_ACCUMULATIONS = 3  # that are tried, to fit short epochs
# These train a reference alone, after the latest candidate.
_FOLLOWERS = {
    Question.STRIPS: "steps-strips",
    Question.ORDER: "steps-permuted",
    Question.ROUNDING: "steps-nudged",
    Question.ALONE: "steps-alone",
    Question.STEADY: "steps-again",
    Question.ONE_SHARD: "steps-one-shard",
}
_ASIDE = (Question.BLIND, Question.REPLAY, Question.REDEAL)  # no follower follows their candidate
_REFERENCES = {"joined": "steps-reference", "redealt": "steps-redealt", "replayed": "steps-replay"}


@dataclass
class Trainings:
    runner: Runner
    candidate: Setup
    reference: Setup
    made: list[Training] = field(default_factory=list)
    leader: Training | None = None  # the candidate that followers follow

    def run(self, experiment: Experiment, *, fall_back: bool) -> Outcome | Stopped:
        question, plan, matching, leader = experiment.question, experiment.plan, experiment.matching, self.leader
        if question is Question.REPEATABLE:
            # Our own seed would make an unseeded start look repeatable.
            reseeded = replace(self.candidate, seed=self.candidate.seed + self.candidate.ranks)
            again = self._train("steps-candidate", reseeded, plan)
            return Outcome(side_of(again), None, plan, matching) if again.ok else Broken("candidate", again)
        if leader and (name := _FOLLOWERS.get(question)):
            setup, corrects = self._reference(matching), question is not Question.ALONE
            follower, matching = follow(self.runner, name, setup, leader, plan, matching, corrects=corrects)
            self.made.append(follower)
            is_sound = follower.ok and follower.traces
            if not is_sound:
                return Broken("reference", follower)
            return Outcome(None, sides_of(leader, follower)[1], plan, matching)
        outcome = self._pair(plan, matching, fall_back=fall_back)
        if leader and (question in _ASIDE or not isinstance(outcome, Outcome)):
            self.leader = leader
        return outcome

    def bear_controls(self, plan: Plan) -> tuple[Training, Plan]:
        """Trains the candidate, and again without each control that may have made it crash."""
        training, plan = self._fit_accumulation(plan)
        while training.status == "crashed" and (fewer := fallbacks.without_a_control(plan, side_of(training))):
            training, plan = self._fit_accumulation(fewer)
        return training, plan

    def bear_pins(self, plan: Plan) -> tuple[Training, Plan]:
        """Likewise, and stops short of a crash that doesn't happen without pins."""
        training, plan = self.bear_controls(plan)
        if training.status != "crashed" or not (shorter := fallbacks.before_the_crash(plan, side_of(training))):
            return training, plan
        unpinned = self._train("steps-unpinned", replace(self.candidate, trackers=False), Plan(steps=plan.steps))
        return self._fit_accumulation(shorter) if unpinned.ok else (training, plan)

    def discard_files(self) -> None:
        for training in self.made:
            shutil.rmtree(training.files.work, ignore_errors=True)
            shutil.rmtree(training.files.written, ignore_errors=True)  # checkpoints of junk
            shutil.rmtree(training.files.objects, ignore_errors=True)

    def _reference(self, matching: Matching) -> Setup:
        if matching.deal == "joined":
            return self.reference
        return self.candidate if matching.deal == "redealt" else replace(self.candidate, ranks=1, force_ranks=True)

    def _pair(self, plan: Plan, matching: Matching, *, fall_back: bool) -> Outcome | Stopped:
        runner, name, setup, waiting = self.runner, _REFERENCES[matching.deal], self._reference(matching), None
        with contextlib.ExitStack() as started:
            if runner.allocation.devices.kind == "cpu":
                # It imports its framework meanwhile. On GPUs it would take memory that the candidate needs.
                waiting = started.enter_context(start_reference(runner, name, setup, plan, matching))
            self.leader, settled = self.bear_pins(plan) if fall_back else self._fit_accumulation(plan)
            if stopped := obstacles.of_candidate(self.leader):
                return stopped
            if settled != plan:
                started.close()
                waiting = None
            reference, matching = follow(runner, name, setup, self.leader, settled, matching, waiting)
        self.made.append(reference)
        stopped = obstacles.of_any_side("reference", reference)
        return stopped or Outcome(*sides_of(self.leader, reference), settled, matching)

    def _fit_accumulation(self, plan: Plan) -> tuple[Training, Plan]:
        training = self._train("steps-candidate", self.candidate, plan)
        for _ in range(_MOST_ACCUMULATIONS):
            count = training.ok and fallbacks.better_accumulation(side_of(training), plan.controls.accumulation)
            if not count:
                break
            plan = plan.controlling(accumulation=count)
            training = self._train("steps-candidate", self.candidate, plan)
        return training, plan

    def _train(self, name: str, setup: Setup, plan: Plan) -> Training:
        self.made.append(training := self.runner.train(name, setup, plan))
        return training


def sides_of(candidate: Training, reference: Training) -> tuple[Side, Side]:
    return assembled_pair(side_of(candidate), side_of(reference))


def side_of(training: Training) -> Side:
    def orders(kind: str, rank: int, number: int) -> NDArray[np.int64] | None:
        path = training.files.data(kind, rank, number)
        return np.fromfile(path, dtype=np.int64) if path.exists() else None

    return Side(training.traces, orders, in_half_precision=not training.plan.controls.float32)
