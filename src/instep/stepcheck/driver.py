"""The step check: runs the experiments that the evidence asks for, and returns the diagnosis."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from instep.launch.matching import Matching
from instep.launch.training import Runner
from instep.records.plan import Plan
from instep.records.setups import Setup, Training
from instep.stepcheck import epoch_ends, experiments, obstacles
from instep.stepcheck.comparison import Comparison, apply_rules
from instep.stepcheck.diagnosis import Diagnosis, diagnose
from instep.stepcheck.inquiry import Experiment, Inquiry, Outcome, Question, Terms, UnknownLayout, learn
from instep.stepcheck.locating import located
from instep.stepcheck.measure.samples import count_samples
from instep.stepcheck.measure.walk import measure
from instep.stepcheck.obstacles import Broken, Stopped
from instep.stepcheck.trainings import DEFAULT_STEPS, Trainings, side_of, sides_of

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
        driver = _Driver(trainings, terms)
        found = driver.compare(Plan.step_check(steps or DEFAULT_STEPS))
        if not isinstance(found, Comparison):
            return found
        diagnosis = diagnose(candidate, reference, found, strict=strict, allow=allow)
        return located(diagnosis, trainings, driver.first.plan, driver.first.matching) if driver.first else diagnosis
    finally:
        trainings.discard_files()


@dataclass
class _Driver:
    trainings: Trainings
    terms: Terms
    first: Inquiry | None = None  # on whole epochs

    def compare(self, plan: Plan) -> Comparison | Stopped:
        first, not_joined = self._inquire(plan, Matching()), ""
        if isinstance(first, Inquiry) and _may_hide_its_links(first):
            again = self._inquire(plan.controlling(no_compile=True), Matching())
            first = again if isinstance(again, Inquiry) and again.table.candidate.layout else first
        if isinstance(first, Broken) and (redealt := self._redeal(first)):
            not_joined, first = first.training.message, redealt
        if isinstance(first, Broken) and (alone := self._ranks_alone(first)):
            return alone
        self.first = first if isinstance(first, Inquiry) else None
        found = self._reach_the_ends(first) if isinstance(first, Inquiry) else first
        return replace(found, not_joined=not_joined) if isinstance(found, Comparison) else found

    def _redeal(self, broken: Broken) -> Inquiry | None:
        """In place of one process that can't take the joined batch."""
        if not (leader := self._without_a_reference(broken)):
            return None
        design = experiments.redealing(side_of(leader), leader.plan)
        found = design and self._inquire(*design)
        return found if isinstance(found, Inquiry) else None

    def _ranks_alone(self, broken: Broken) -> Comparison | None:
        """For a model that is sharded or split over the ranks, and fits no single process."""
        if not (leader := self._without_a_reference(broken)):
            return None
        side, _ = sides_of(leader, leader)
        if not (side.is_split or side.sharded):
            return None
        found = apply_rules(measure(side, side, count_samples(side, None)))
        evidence = found.evidence + [UnknownLayout(reason="alone")] * (not side.copied)
        return replace(found, evidence=evidence, not_joined=broken.training.message, is_alone=True)

    def _without_a_reference(self, broken: Broken) -> Training | None:
        """The candidate, if it is the script on one process that broke."""
        has_crashed = (broken.side, broken.training.status) == ("reference", "crashed")
        return self.trainings.leader if has_crashed and self.terms.is_default else None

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


def _may_hide_its_links(first: Inquiry) -> bool:
    """Collectives in compiled code are unseen, so ranks that share a model may have been taken for replicas."""
    side = first.table.candidate
    is_odd = first.unknown_layout or any(one.cause in ("not-sharded", "ranks-start-apart") for one in first.faults)
    return bool(is_odd and side.facts.compiled and not side.layout)
