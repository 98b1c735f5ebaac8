"""The step check: runs the experiments that the evidence asks for, and returns the diagnosis."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from instep.launch.matching import Matching
from instep.launch.training import Runner
from instep.records.plan import Plan
from instep.records.setups import Setup
from instep.stepcheck import epoch_ends, experiments, obstacles
from instep.stepcheck.comparison import Comparison
from instep.stepcheck.diagnosis import Diagnosis, diagnose
from instep.stepcheck.inquiry import Experiment, Inquiry, Outcome, Question, Terms, learn
from instep.stepcheck.obstacles import Broken, Stopped
from instep.stepcheck.trainings import DEFAULT_STEPS, Trainings, plan_of, side_of

# Without these a doubt can be neither blamed nor dropped. Any other that breaks leaves something unchecked.
_NEEDED = (Question.REDRAWN, Question.RECURS, Question.ROUNDING)


def check_steps(
    runner: Runner,
    candidate: Setup,
    reference: Setup,
    *,
    steps: int | None = None,
    strict: bool = False,
    allow: Collection[str] = (),
) -> Diagnosis | Stopped:
    terms = Terms(
        other_script=reference.title != candidate.title,
        other_arguments=reference.args != candidate.args,
        is_default=reference.ranks == 1 and reference.is_but_for_its_ranks(candidate),
        allow=allow,
    )
    trainings = Trainings(runner, candidate, reference)
    try:
        found = _Driver(trainings, terms).compare(Plan.step_check(steps or DEFAULT_STEPS))
        if not isinstance(found, Comparison):
            return found
        return diagnose(candidate, reference, found, strict=strict, allow=allow)
    finally:
        trainings.discard_files()


@dataclass
class _Driver:
    trainings: Trainings
    terms: Terms

    def compare(self, plan: Plan) -> Comparison | Stopped:
        first, not_joined = self._inquire(plan, Matching()), ""
        if isinstance(first, Broken) and (redealt := self._redeal(first)):
            not_joined, first = first.training.message, redealt
        found = self._reach_the_ends(first) if isinstance(first, Inquiry) else first
        return replace(found, not_joined=not_joined) if isinstance(found, Comparison) else found

    def _redeal(self, broken: Broken) -> Inquiry | None:
        """In place of one process that can't take the joined batch."""
        leader = self.trainings.leader
        if not (leader and self.terms.is_default) or (broken.side, broken.training.status) != ("reference", "crashed"):
            return None
        design = experiments.redealing(side_of(leader), plan_of(leader))
        found = design and self._inquire(*design)
        return found if isinstance(found, Inquiry) else None

    def _reach_the_ends(self, first: Inquiry) -> Comparison | Stopped:
        found, why_not = first.conclusion(), ""
        plan, matching = epoch_ends.next_plan(first), replace(first.matching, merge_evaluation=False)
        while plan:
            ends = self._inquire(plan, matching, epoch_ends.settled(first), fall_back=False)
            if isinstance(ends, Inquiry):
                return epoch_ends.merged(found, ends.conclusion(), other_arguments=self.terms.other_arguments)
            if obstacles.ranks_diverge(ends):
                return ends
            plan, why_not = epoch_ends.next_plan(first, plan, side_of(ends.training)), ends.training.message
        return replace(found, ends_not_reached=why_not)

    def _inquire(
        self, plan: Plan, matching: Matching, without: frozenset[Question] = frozenset(), *, fall_back: bool = True
    ) -> Inquiry | Stopped:
        outcome = self.trainings.run(Experiment(Question.FIRST, plan, matching), fall_back=fall_back)
        if not isinstance(outcome, Outcome):
            return outcome
        inquiry = Inquiry.after_first_pair(outcome, self.terms)
        while experiment := experiments.next_experiment(inquiry, without):
            is_needed = experiment.question in _NEEDED
            if not isinstance(outcome := self.trainings.run(experiment, fall_back=is_needed), Outcome):
                if is_needed:
                    return outcome
                outcome = Outcome(None, None, experiment.plan, experiment.matching)
            inquiry = learn(inquiry, experiment, outcome)
        return inquiry
