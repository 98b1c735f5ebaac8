"""Which trainings the step check needs: a short pinned pair, and further ones only where that leaves a doubt.

Nothing here trains. `next_experiment` chooses from the evidence so far, and `learn` takes in what came of it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto

from instep.launch.matching import Matching
from instep.records.plan import Plan
from instep.stepcheck.comparison import Comparison, apply_rules
from instep.stepcheck.evidence import UNEXPLAINED
from instep.stepcheck.measure.logged import against_one_shard
from instep.stepcheck.measure.samples import count_samples
from instep.stepcheck.measure.table import Table
from instep.stepcheck.measure.walk import measure
from instep.stepcheck.measure.weights import differing_weights
from instep.stepcheck.rules.schedule import ScheduleDiffers
from instep.stepcheck.rules.start import Redrawn
from instep.stepcheck.sides import Side


class Question(Enum):
    """What an experiment settles. Each is asked at most once, and in this order."""

    FIRST = auto()  # do the sides differ?
    REPEATABLE = auto()  # does the candidate start from the same weights twice?
    REDRAWN = auto()  # do the sides differ once both start from the same noise?
    SAME_SAMPLES = auto()  # or once the reference can read all that the candidate did?
    RECURS = auto()  # does a gap come again under other pins, and what shape has it?
    ROUNDING = auto()  # how large a gap does rounding alone make?
    ONE_SHARD = auto()  # is a logged figure that of rank 0's shard?
    WHOLE_EPOCHS = auto()  # do the schedules differ where no epoch is shortened?


@dataclass(frozen=True)
class Experiment:
    question: Question
    plan: Plan
    matching: Matching


@dataclass(frozen=True)
class Outcome:
    """What an experiment's trainings left. A side that it did not train is None."""

    candidate: Side | None
    reference: Side | None
    plan: Plan  # with the accumulation count that the candidate turned out to have
    matching: Matching  # as the reference's attempts corrected it


@dataclass(frozen=True)
class Inquiry:
    """The evidence so far."""

    asked: tuple[Question, ...]
    plan: Plan  # that of the latest pair
    matching: Matching
    comparison: Comparison
    other_script: bool  # the reference is not the candidate's script
    doubted: Comparison | None = None  # the comparison that this one was made to confirm
    unrepeatable: bool = False

    @classmethod
    def after_first_pair(cls, outcome: Outcome, *, other_script: bool) -> "Inquiry":
        assert outcome.candidate and outcome.reference
        table = measure(outcome.candidate, outcome.reference, count_samples(outcome.candidate, outcome.reference))
        return cls((Question.FIRST,), outcome.plan, outcome.matching, apply_rules(table), other_script)

    @property
    def table(self) -> Table:
        return self.comparison.table

    def conclusion(self) -> Comparison:
        """The latest comparison, with what only the experiments know."""
        if not (names := list(self.plan.controls.redrawn_weights)):
            return self.comparison
        note = Redrawn(
            step=0,
            tensor=names[0],
            count=len(names),
            reason="unrepeatable" if self.unrepeatable else "initialised-in-shards",
        )
        return replace(self.comparison, evidence=[*self.comparison.evidence, note])


def next_experiment(inquiry: Inquiry) -> Experiment | None:
    for question, design in _DESIGNS.items():
        if question.value > inquiry.asked[-1].value and (wanted := design(inquiry)):
            return Experiment(question, *wanted)
    return None


def learn(inquiry: Inquiry, experiment: Experiment, outcome: Outcome) -> Inquiry:
    inquiry = replace(inquiry, asked=(*inquiry.asked, experiment.question))
    table, doubted = inquiry.table, inquiry.doubted
    match experiment.question, outcome.candidate, outcome.reference:
        case Question.REPEATABLE, again, _:
            differs = again and again.records and differing_weights(table.candidate, again)
            return replace(inquiry, unrepeatable=bool(differs))
        case Question.ROUNDING, _, Side() as twin:
            noise = measure(twin, table.reference, table.samples).as_noise()
            table = measure(table.candidate, table.reference, table.samples, doubted.table if doubted else None, noise)
            return replace(inquiry, comparison=apply_rules(table, doubted))
        case Question.ONE_SHARD, _, Side() as shard:
            table = replace(table, figures=against_one_shard(table.figures, table.candidate, shard))
            return replace(inquiry, comparison=apply_rules(table, doubted))
        case Question.WHOLE_EPOCHS, Side() as candidate, Side() as reference:
            whole = apply_rules(measure(candidate, reference, table.samples))
            evidence = [one for one in inquiry.comparison.evidence if not isinstance(one, ScheduleDiffers)]
            evidence += [one for one in whole.evidence if one.stage == "lr"]
            return replace(inquiry, comparison=Comparison(table, evidence))
        case question, Side() as candidate, Side() as reference:
            doubted = inquiry.comparison if question is Question.RECURS else None
            # The samples stay those of the first pair, whose loaders no experiment has changed.
            table = measure(candidate, reference, table.samples, doubted.table if doubted else None)
            comparison = apply_rules(table, doubted)
            return replace(
                inquiry, plan=outcome.plan, matching=outcome.matching, comparison=comparison, doubted=doubted
            )
    raise ValueError(f"{experiment.question} lacks the training that answers it.")


def may_be_rounding(comparison: Comparison) -> bool:
    """Whether a twin that is nudged by an ulp might differ as much. It would in a timing, too."""
    figures = comparison.table.figures.of_evaluations.values()
    return comparison.has(*UNEXPLAINED) or not all(gap.of_quality for gap in figures)


def better_accumulation(candidate: Side, assumed: int) -> int | None:
    """The batches per step to train the candidate again with, if the assumed count doesn't fit its shortened epochs."""
    passes = candidate.traces[0].passes if candidate.traces else []
    shortened = next((one for one in passes if one.training and one.dropped and one.fingerprints), None)
    if shortened is None:
        return None
    if not (steps := candidate.traces[0].steps):
        return assumed * 8
    count = max(1, round(len(steps[0].fetched) / len(shortened.fingerprints[0])))
    if count >= (shortened.length or 0):  # the epoch ended before the accumulation did
        return assumed * 8
    return count if shortened.dropped % count else None


_Design = tuple[Plan, Matching] | None


def _repeatable(inquiry: Inquiry) -> _Design:
    if not inquiry.comparison.has("start-differs") or inquiry.table.candidate.facts.initialised_in_shards:
        return None
    return replace(inquiry.plan, steps=1), inquiry.matching


def _redrawn(inquiry: Inquiry) -> _Design:
    table, plan = inquiry.table, inquiry.plan
    harmless = inquiry.unrepeatable or table.candidate.facts.initialised_in_shards
    if not inquiry.comparison.has("start-differs") or not harmless:
        return None
    if not (weights := differing_weights(table.candidate, table.reference)):
        return None
    return replace(plan, controls=replace(plan.controls, redrawn_weights=weights)), inquiry.matching


def _same_samples(inquiry: Inquiry) -> _Design:
    plan, figures = inquiry.plan, inquiry.table.figures
    if inquiry.comparison.has("data-differs") and _can_copy_samples(inquiry):
        plan = replace(plan, observed=replace(plan.observed, sample_copies=True))
    if figures.skipped and figures.shortened:
        plan = replace(plan, controls=replace(plan.controls, whole_loaders=tuple(sorted(figures.shortened))))
    return None if plan == inquiry.plan else (plan, inquiry.matching)


def _can_copy_samples(inquiry: Inquiry) -> bool:
    """Copying them would hide a change in how another script prepares the same data set."""
    passes = [next((one for one in trace.passes if one.training), None) for trace in inquiry.table.candidate.traces]
    marks = {one.dataset_mark if one else None for one in passes}
    return any(passes) and not (inquiry.other_script and len(marks) == 1 and all(marks))


def _recurs(inquiry: Inquiry) -> _Design:
    has_gap = any(row.gradient_gap or row.update_gap for row in inquiry.table.rows)
    settled = any(one.weight == "fault" and one.certain for one in inquiry.comparison.evidence)
    if not inquiry.table.figures.of_evaluations and (settled or not has_gap):
        return None
    plan = replace(inquiry.plan, controls=replace(inquiry.plan.controls, pin_seed=1))
    return plan.confirming(), replace(inquiry.matching, merge_evaluation=True)


def _rounding(inquiry: Inquiry) -> _Design:
    if not inquiry.doubted or not may_be_rounding(inquiry.comparison):
        return None
    return inquiry.plan.nudged(), inquiry.matching


def _one_shard(inquiry: Inquiry) -> _Design:
    """A collective that came before the figure need not have reduced it."""
    gaps = inquiry.table.figures.of_evaluations.values()
    if not inquiry.doubted or not any(gap.sharded and gap.only_on_rank_0 and gap.entry.collectives for gap in gaps):
        return None
    return inquiry.plan, replace(inquiry.matching, evaluate_rank=0, merge_evaluation=False)


def _whole_epochs(inquiry: Inquiry) -> _Design:
    """A schedule may be sized by the epoch, so a difference within a short epoch must hold in a whole one."""
    plan, found = inquiry.plan, [one for one in inquiry.comparison.evidence if isinstance(one, ScheduleDiffers)]
    epochs = [one for one in inquiry.table.candidate.traces[0].passes if one.training]
    shortened = sorted({one.loader for one in epochs if one.dropped})
    if not found or not shortened or found[0].step in [one.first_step for one in epochs[1:]]:
        return None
    controls = replace(plan.controls, whole_loaders=(*plan.controls.whole_loaders, *shortened))
    return replace(plan, controls=controls).confirming(False), inquiry.matching


_DESIGNS: dict[Question, Callable[[Inquiry], _Design]] = {
    Question.REPEATABLE: _repeatable,
    Question.REDRAWN: _redrawn,
    Question.SAME_SAMPLES: _same_samples,
    Question.RECURS: _recurs,
    Question.ROUNDING: _rounding,
    Question.ONE_SHARD: _one_shard,
    Question.WHOLE_EPOCHS: _whole_epochs,
}
