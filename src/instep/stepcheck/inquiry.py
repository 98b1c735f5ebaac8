"""The evidence that the step check's experiments have given so far."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from instep.launch.matching import Matching
from instep.records.facts import Applied
from instep.records.plan import Plan
from instep.stepcheck import binding
from instep.stepcheck.comparison import Comparison, apply_rules
from instep.stepcheck.evidence import Evidence
from instep.stepcheck.layouts.cuts import Placing, Unknown, place
from instep.stepcheck.measure import logged
from instep.stepcheck.measure.endings import early_end
from instep.stepcheck.measure.rates import compare_rates
from instep.stepcheck.measure.replay import compare_losses, compare_replay
from instep.stepcheck.measure.samples import count_samples
from instep.stepcheck.measure.table import Table
from instep.stepcheck.measure.walk import measure
from instep.stepcheck.measure.weights import differing_weights, multiples, other_shapes
from instep.stepcheck.rules.missing_samples import EndsEarly
from instep.stepcheck.rules.start import Redrawn
from instep.stepcheck.sides import Side

WIDENED = {Applied.NO_AUTOCAST, Applied.NO_HALF_PRECISION, Applied.NO_MIXED_PRECISION, Applied.NO_COMPRESSION}


class Question(Enum):
    """What an experiment settles. Each is asked at most once, and in this order."""

    FIRST = auto()  # do the sides differ?
    STRIPS = auto()  # of the weights that the script has cut by hand, which are fused?
    PLACED = auto()  # do the sides differ once each part has its place in the whole?
    REPEATABLE = auto()  # does the candidate start from the same weights twice?
    REDRAWN = auto()  # do the sides differ once both start from the same noise?
    SAME_SAMPLES = auto()  # or once the reference can read all that the candidate did?
    BLIND = auto()  # does the loss differ however the parts are put together?
    WOKEN = auto()  # or once the weights that start at zero let a gradient through?
    RECURS = auto()  # does a gap come again under other pins, and what shape has it?
    ORDER = auto()  # does a permutation that the sides could not share change a gradient at all?
    ROUNDING = auto()  # how large a gap does rounding alone make?
    REPLAY = auto()  # does one process compute what a rank did, in its own precision and with its randomness?
    REDEAL = auto()  # do the ranks get the same loss from the same samples, dealt another way?
    ALONE = auto()  # which rates has one process that is given nothing, and when does it end?
    STEADY = auto()  # which logged figures come out the same twice?
    WHOLE_EVALUATION = auto()  # do they differ where no evaluation is shortened?
    SHAKEN = auto()  # which of them follow an evaluation's predictions?
    ONE_SHARD = auto()  # is such a figure that of rank 0's shard?
    PLACE = auto()  # at which operation do the sides part?


@dataclass(kw_only=True)
class UnknownLayout(Evidence):
    """The model is split over the ranks in a way that could not be worked out, so no gap says anything."""

    cause = "unsupported"
    stage = "control"
    weight = "undecided"

    reason: Unknown


@dataclass(frozen=True)
class Experiment:
    question: Question
    plan: Plan
    matching: Matching


@dataclass(frozen=True)
class Outcome:
    """What an experiment's trainings left. A side is None if it was not trained, or broke."""

    candidate: Side | None
    reference: Side | None
    plan: Plan  # without the controls that the script can't run under
    matching: Matching  # as the reference's attempts corrected it


@dataclass(frozen=True)
class Terms:
    """What the user has asked for."""

    other_script: bool = False  # the reference is not the candidate's script
    other_arguments: bool = False
    is_default: bool = True  # the reference is the candidate itself, on one process
    allow: Collection[str] = ()


@dataclass(frozen=True)
class Inquiry:
    terms: Terms
    asked: tuple[Question, ...]
    latest: Outcome  # the pair that further experiments vary
    comparison: Comparison
    doubted: Comparison | None = None  # the comparison that this one was made to confirm
    redrawn: tuple[str, ...] = ()
    unrepeatable: frozenset[str] = frozenset()  # weights that start otherwise in every run
    only_shuffles: bool = False  # the draws that the sides could not share
    unsteady: frozenset[str] = frozenset()  # logged figures that no two runs share, such as timings
    placing: Placing | None = None  # that is still to be tried
    unknown_layout: Unknown | None = None

    @classmethod
    def after_first_pair(cls, outcome: Outcome, terms: Terms) -> "Inquiry":
        assert outcome.candidate and outcome.reference
        table = measure(outcome.candidate, outcome.reference, count_samples(outcome.candidate, outcome.reference))
        return cls(terms, (Question.FIRST,), outcome, apply_rules(table)).placed({})

    def placed(self, strips: Mapping[str, Sequence[int]]) -> "Inquiry":
        """With what the shapes and names of the weights say about a model that is split by hand."""
        candidate, reference = self.table.candidate, self.table.reference
        if self.plan.controls.placements or not (candidate.records and reference.records):
            return self
        if not candidate.layout:
            # The same script builds another model, so it may be split in a way that the probe can't see.
            is_other = not (self.terms.other_script or candidate.is_keras) and other_shapes(candidate, reference, 0)
            return replace(self, unknown_layout="no-links" if is_other and candidate.world > reference.world else None)
        found = None if candidate.layout.by_position else place(candidate, reference, strips)
        return replace(self, unknown_layout=found) if isinstance(found, str) else replace(self, placing=found)

    @property
    def table(self) -> Table:
        return self.comparison.table

    @property
    def plan(self) -> Plan:
        return self.latest.plan

    @property
    def matching(self) -> Matching:
        return self.latest.matching

    @property
    def faults(self) -> list[Evidence]:
        return [
            one for one in self.conclusion().evidence if one.weight == "fault" and one.cause not in self.terms.allow
        ]

    def conclusion(self) -> Comparison:
        """The latest comparison, with what only the experiments know."""
        if self.unknown_layout:
            return replace(self.comparison, evidence=[UnknownLayout(reason=self.unknown_layout)])
        weighed = binding.weigh(self.comparison, replay_may_decide=self.terms.is_default)
        found = [one for one in weighed.evidence if not (isinstance(one, EndsEarly) and self.terms.other_arguments)]
        if self.redrawn:
            note = Redrawn(
                step=0,
                tensor=self.redrawn[0],
                count=len(self.redrawn),
                reason="unrepeatable" if self.unrepeatable else "initialised-in-shards",
            )
            found.append(note)
        return replace(weighed, evidence=found)

    def seeing(self, table: Table) -> "Inquiry":
        return replace(self, comparison=apply_rules(table, self.doubted))


def learn(inquiry: Inquiry, experiment: Experiment, outcome: Outcome) -> Inquiry:
    """An experiment that broke teaches nothing: its control was too much for the script."""
    inquiry = replace(inquiry, asked=(*inquiry.asked, experiment.question))
    table, latest = inquiry.table, inquiry.latest
    assert latest.candidate and latest.reference
    match experiment.question, outcome.candidate, outcome.reference:
        case Question.STRIPS, _, alone:
            return inquiry.placed(alone.records[0][0].strips if alone and alone.records else {})
        case Question.PLACED, Side() as candidate, Side() as reference:
            table = measure(candidate, reference, count_samples(candidate, reference))
            return replace(inquiry, latest=outcome, placing=None).seeing(table)
        case Question.BLIND, Side() as candidate, Side() as reference:
            if not _differs_however_placed(measure(candidate, reference, table.samples), outcome.plan):
                return replace(inquiry, unknown_layout="other-forward")
        case Question.PLACED | Question.BLIND, _, _:
            return replace(inquiry, unknown_layout="broke")
        case Question.REPEATABLE, Side() as again, _:
            varying = differing_weights(table.candidate, again) if again.records else {}
            return replace(inquiry, unrepeatable=frozenset(varying) - multiples(table.candidate, table.reference))
        case Question.ORDER, _, Side() as twin:
            rows = measure(twin, table.reference, table.samples).rows
            if rows and all(row.gradients and not row.gradient_gap for row in rows):
                earlier = inquiry.doubted.table if inquiry.doubted else None
                table = measure(table.candidate, table.reference.sharing_all_draws(), table.samples, earlier)
                return replace(inquiry, only_shuffles=True).seeing(table)
        case Question.ROUNDING, _, Side() as twin:
            noise = measure(twin, table.reference, table.samples).as_noise()
            earlier = inquiry.doubted.table if inquiry.doubted else None
            return inquiry.seeing(measure(table.candidate, table.reference, table.samples, earlier, noise))
        case Question.REPLAY, Side() as candidate, Side() as alone if not outcome.plan.observed.tape:
            return inquiry.seeing(replace(table, replay=compare_losses(candidate, alone)))
        case Question.REPLAY, Side() as candidate, Side() as alone:
            in_half = table.candidate.is_coarse or bool(WIDENED & set(table.candidate.facts.controls))
            # tf.distribute adds the replicas' gradients up, so a summed loss is healthy, and unlike a replay's.
            is_divided = binding.in_doubt(inquiry.comparison) or binding.goes_by_a_fixed_batch_size(table)
            may_be_a_sum = candidate.on_tensorflow and not is_divided
            candidate = replace(candidate, in_half_precision=in_half)
            replay = compare_replay(candidate, alone, joined_gap=table.largest_gap, may_be_a_sum=may_be_a_sum)
            return inquiry.seeing(replace(table, replay=replay))
        case Question.REDEAL, Side() as candidate, Side() as redealt:
            redealt = redealt.sharing_all_draws() if inquiry.only_shuffles else redealt
            depends = _depends(measure(candidate, redealt, table.samples))
            return inquiry.seeing(replace(table, depends_on_the_deal=depends))
        case Question.ALONE, _, Side() as alone:
            its = compare_rates(table.candidate, alone)
            rates = replace(table.rates, by_samples=table.rates.by_samples and (its.by_samples or not its.gap))
            end = table.early_end and early_end(table.candidate, alone)
            samples = table.samples
            if any(sizes.is_in_doubt for sizes in samples.sizes):
                samples = replace(samples, sizes=count_samples(table.candidate, alone).sizes)
            return inquiry.seeing(replace(table, rates=rates, early_end=end, samples=samples))
        case Question.STEADY, _, Side() as twin:
            unsteady = logged.unsteady(table.reference, twin)
            inquiry = replace(inquiry, unsteady=frozenset(unsteady))
            return inquiry.seeing(replace(table, figures=table.figures.without(unsteady)))
        case Question.WHOLE_EVALUATION, Side() as candidate, Side() as reference:
            figures = logged.compare_figures(candidate, reference).without(set(inquiry.unsteady))
            return replace(inquiry, latest=outcome).seeing(replace(table, figures=figures))
        case Question.SHAKEN, Side() as candidate, Side() as reference:
            figures = logged.after_shaking(table.figures, latest.reference, candidate, reference)
            return replace(inquiry, latest=outcome).seeing(replace(table, figures=figures))
        case Question.ONE_SHARD, _, Side() as shard:
            figures = logged.against_one_shard(table.figures, latest.candidate, shard)
            return inquiry.seeing(replace(table, figures=figures))
        case question, Side() as candidate, Side() as reference:
            doubted = inquiry.comparison if question is Question.RECURS else None
            redrawn = tuple(outcome.plan.controls.redrawn_weights) if question is Question.REDRAWN else inquiry.redrawn
            # The samples stay those of the first pair, whose loaders no experiment has changed.
            table = measure(candidate, reference, table.samples, doubted.table if doubted else None)
            return replace(inquiry, latest=outcome, doubted=doubted, redrawn=redrawn).seeing(table)
    return inquiry


def _differs_however_placed(blind: Table, plan: Plan) -> bool:
    """A loss alone may differ by a factor that the script takes out of the gradients later."""
    if not blind.rows or (first := blind.rows[0]).start_apart:
        return bool(blind.rows)
    placed = {one.name for rank in plan.controls.placements for one in rank.values()}
    others = [ratio for name, ratio in blind.ratios.items() if name not in placed]
    is_handed_on = not others or bool(first.gradients_apart) or any(ratio[first.step] > 1 for ratio in others)
    return bool(first.losses and not first.losses.agree and is_handed_on)


def _depends(redealt: Table) -> bool | None:
    """By the loss, which no kink disturbs."""
    rows = [row for row in redealt.rows if row.losses and not row.other_draw]
    return any(row.losses and not row.losses.are_equal for row in rows) if rows else None
