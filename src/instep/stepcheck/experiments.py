"""Which trainings the step check needs: a short pinned pair, and further ones only where that leaves a doubt.

Nothing here trains. `next_experiment` chooses from the evidence so far, and `inquiry.learn` takes in what came of it.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction

from instep.launch import teams
from instep.launch.matching import Matching
from instep.launch.samples import is_sliced, same_inputs
from instep.records.facts import PERMUTATIONS, Applied
from instep.records.plan import Plan
from instep.stepcheck import binding
from instep.stepcheck.evidence import UNEXPLAINED
from instep.stepcheck.inquiry import WIDENED, Experiment, Inquiry, Question
from instep.stepcheck.measure.table import Table
from instep.stepcheck.measure.weights import differing_weights, zero_weights
from instep.stepcheck.rules.unexplained import LossDiffers
from instep.stepcheck.sides import Side, batch_ratio

_FEW_STEPS = 4
_SIZE_OF_WOKEN_WEIGHTS = 0.1
_IN_VIEW = 0.01  # an error that must be able to show in a tensor's gradient

_Design = tuple[Plan, Matching] | None


def next_experiment(inquiry: Inquiry, without: frozenset[Question] = frozenset()) -> Experiment | None:
    for question, design in () if inquiry.unknown_layout else _DESIGNS.items():
        if question.value > inquiry.asked[-1].value and question not in without and (wanted := design(inquiry)):
            return Experiment(question, *wanted)
    return None


def redealing(candidate: Side, plan: Plan) -> _Design:
    """The same ranks on the same samples, dealt another way. That needs no larger batch, and no other rank count."""
    traces = candidate.layout.recorded if candidate.layout else candidate.traces
    readers = teams.readers(traces)
    first = next((one for one in readers[0].passes if one.training), None) if readers else None
    if not first or candidate.world < 2:
        return None
    if first.whole_batches or is_sliced(first, len(readers)) or len(next(iter(first.fingerprints), ())) < 2:
        return None
    plan = plan.controlling(no_statistics=candidate.facts.batchnorm).observing(sample_copies=True)
    seats = teams.seats(traces, teams.teams(traces)) if len(readers) < candidate.world else ()
    return plan, Matching(deal="redealt", seats=seats)


def _strips(inquiry: Inquiry) -> _Design:
    if not (inquiry.placing and inquiry.placing.axes):
        return None
    return replace(inquiry.plan, steps=1).observing(strips=inquiry.placing.axes), inquiry.matching


def _placed(inquiry: Inquiry) -> _Design:
    if not (placing := inquiry.placing):
        return None
    return inquiry.plan.controlling(placements=placing.placements, whole_sizes=placing.sizes), inquiry.matching


def _blind(inquiry: Inquiry) -> _Design:
    """A placement is trusted if the initial values or the forward pass bear it out. Otherwise it may be the fault."""
    plan, first = inquiry.plan, next(iter(inquiry.table.rows), None)
    if not (plan.controls.placements and inquiry.redrawn and first) or first.other_samples:
        return None
    has_the_direction = not (first.gradient_gap or first.gradients_apart) or (first.factor and first.factor.everywhere)
    if (first.losses and first.losses.agree) or (first.comparable and has_the_direction):
        return None
    shapes, sizes = inquiry.table.reference.shapes, plan.controls.redrawn_weights
    by_shape = {tuple(shapes[name]): size for name, size in sizes.items()}
    weights = {name: by_shape[tuple(shapes[name])] for name in sizes}
    return replace(plan, steps=1).controlling(blind_noise=True, redrawn_weights=weights), inquiry.matching


def _repeatable(inquiry: Inquiry) -> _Design:
    if not inquiry.comparison.has("start-differs") or inquiry.table.candidate.starts_in_parts:
        return None
    return replace(inquiry.plan, steps=1), inquiry.matching


def _redrawn(inquiry: Inquiry) -> _Design:
    table = inquiry.table
    if not inquiry.comparison.has("start-differs"):
        return None
    weights = differing_weights(table.candidate, table.reference)
    if not table.candidate.starts_in_parts:
        weights = {name: size for name, size in weights.items() if name in inquiry.unrepeatable}
    if not weights:
        return None
    return inquiry.plan.controlling(redrawn_weights=weights), inquiry.matching


def _same_samples(inquiry: Inquiry) -> _Design:
    table = inquiry.table
    # The reference may then read a step's samples in another order, in which they meet other draws.
    is_mixed_up = _indices_find_nothing(table) and not table.reference.facts.unmatched_draws
    if not any(row.other_samples or (row.other_draw and is_mixed_up) for row in table.rows):
        return None
    if inquiry.plan.observed.sample_copies:
        return None
    passes = [next((one for one in trace.passes if one.training), None) for trace in table.candidate.readers.traces]
    marks = {one.dataset_mark if one else None for one in passes}
    # Copying them would hide a change in how another script prepares the same data set.
    if not any(passes) or (inquiry.terms.other_script and len(marks) == 1 and all(marks)):
        return None
    return inquiry.plan.observing(sample_copies=True), inquiry.matching


def _indices_find_nothing(table: Table) -> bool:
    """On the other side: they only count a stream's samples, or each rank holds a part of the data set."""
    ours, theirs = ([epoch[0].dataset_size for epoch in side.epochs] for side in (table.candidate, table.reference))
    return not table.candidate.is_keras and (None in ours or ours[:1] != theirs[:1])


def _woken(inquiry: Inquiry) -> _Design:
    """Behind two layers that start at zero, a gradient is smaller than the rounding of the others."""
    table = inquiry.table
    in_view = sum(sensitivity < _IN_VIEW for sensitivity in table.sensitivities)
    if inquiry.faults or table.candidate.is_coarse or not 0 < in_view <= len(table.ratios) / 2:
        return None
    if table.candidate.is_keras or not (zeros := zero_weights(table.candidate)):
        return None
    weights = inquiry.plan.controls.redrawn_weights | dict.fromkeys(zeros, _SIZE_OF_WOKEN_WEIGHTS)
    return inquiry.plan.controlling(redrawn_weights=weights), inquiry.matching


def _recurs(inquiry: Inquiry) -> _Design:
    has_gap = any(row.gradient_gap or row.update_gap for row in inquiry.table.rows)
    if not has_gap or any(one.weight == "fault" and one.certain for one in inquiry.comparison.evidence):
        return None
    return inquiry.plan.controlling(pin_seed=1).confirming(), inquiry.matching


def _order(inquiry: Inquiry) -> _Design:
    table = inquiry.table
    draws, rows = table.reference.facts.unmatched_draws, [row for row in table.rows if row.other_draw]
    if not (rows and draws) or table.candidate.facts.unmatched_draws or inquiry.faults:
        return None
    if not all(draw.startswith(PERMUTATIONS) for draw in draws) or not same_inputs(rows[0].ours, rows[0].theirs):
        return None
    return inquiry.plan.controlling(other_permutations=True), inquiry.matching


def _rounding(inquiry: Inquiry) -> _Design:
    if not inquiry.doubted or not inquiry.comparison.has(*UNEXPLAINED) or inquiry.table.candidate.is_coarse:
        return None
    return inquiry.plan.nudged(), inquiry.matching


def _replay(inquiry: Inquiry) -> _Design:
    comparison, candidate = inquiry.comparison, inquiry.table.candidate
    is_redealt = inquiry.matching.deal == "redealt"
    if candidate.world < 2 or not candidate.records:
        return None
    doubted = binding.in_doubt(comparison), None if candidate.is_keras else binding.may_hide_a_draw(comparison)
    if any(one not in doubted for one in inquiry.faults) or not (is_redealt or inquiry.table.reference.world == 1):
        return None
    was_changed = candidate.is_coarse or {*WIDENED, Applied.NO_DROPOUT} & set(candidate.facts.controls)
    is_in_doubt = any(doubted) or binding.goes_by_a_fixed_batch_size(inquiry.table)
    if not (was_changed or is_redealt or is_in_doubt or binding.is_not_joined(comparison)):
        return None
    plan = replace(inquiry.plan.replaying(), steps=min(max(_FEW_STEPS, candidate.world), candidate.steps))
    if candidate.is_split or candidate.facts.engine:  # no rank has a gradient of its own to hold against it
        if not doubted[0] or is_redealt:
            return None
        plan = replace(inquiry.plan.confirming(False), steps=plan.steps).controlling(matched_batch_size=False)
    if _indices_find_nothing(inquiry.table):
        plan = plan.observing(sample_copies=True)
    if candidate.is_keras:  # on TensorFlow a summed loss is healthy, so only the batch size that matched can bind
        has_matched = candidate.on_tensorflow and not (is_redealt or binding.is_not_joined(comparison) or is_in_doubt)
        plan = plan.controlling(smooth_kinks=True, matched_batch_size=has_matched)
    matching = replace(inquiry.matching, deal="replayed", widen=False, reshapes=binding.is_not_joined(comparison))
    alone = inquiry.table.reference.records
    if alone and alone[0][0].backwards == candidate.world * candidate.records[0][0].backwards > 0:
        matching = replace(matching, batches=Fraction(candidate.world))  # even if its own batches had the same samples
    return plan.controlling(no_statistics=False), matching


def _redeal(inquiry: Inquiry) -> _Design:
    if not isinstance(doubted := binding.in_doubt(inquiry.comparison), LossDiffers) or inquiry.conclusion().set_aside:
        return None
    return redealing(
        inquiry.table.candidate, replace(inquiry.plan.confirming(False), steps=(doubted.step or 0) + _FEW_STEPS)
    )


def _alone(inquiry: Inquiry) -> _Design:
    table, plan = inquiry.table, inquiry.plan
    facts, end = table.reference.facts, table.early_end
    is_short = any(sizes.is_in_doubt for sizes in table.samples.sizes)
    is_in_doubt = table.rates.by_samples or is_short or (end and end.is_in_doubt)
    if not (is_in_doubt and (facts.enlarged or facts.given_option)):
        return None
    plan = plan.confirming(False).controlling(matched_samples=False, matched_batch_size=False, replayed_draws=False)
    enough = math.ceil(2 * (end.steps + 1) * batch_ratio(table.candidate, table.reference)) if end else 0
    enough = max(enough, math.ceil(table.candidate.steps * facts.enlarged) * is_short)
    return replace(plan, steps=max(plan.steps or 0, enough)).controlling(batchnorm_by_rank=False), inquiry.matching


def _doubted_figures(inquiry: Inquiry) -> bool:
    """Only a script that evaluates can have a fault in a figure."""
    table = inquiry.table
    is_evaluated = table.candidate.facts.evaluates or any(entry.evaluated for entry in table.candidate.traces[0].logged)
    figures = table.figures
    return is_evaluated and bool(figures.of("unknown", "evaluation") or (figures.skipped and figures.shortened))


def _steady(inquiry: Inquiry) -> _Design:
    return (inquiry.plan, inquiry.matching) if inquiry.table.candidate.traces and _doubted_figures(inquiry) else None


def _whole_evaluation(inquiry: Inquiry) -> _Design:
    figures = inquiry.table.figures
    if not (figures.skipped and figures.shortened):
        return None
    loaders = (*inquiry.plan.controls.whole_loaders, *sorted(figures.shortened))
    return inquiry.plan.controlling(whole_loaders=loaders), inquiry.matching


def _shaken(inquiry: Inquiry) -> _Design:
    table = inquiry.table
    if not ((table.figures.gaps and _doubted_figures(inquiry)) or table.figures.unproven):
        return None
    plan = inquiry.plan.controlling(shaken_evaluation=True, no_compile=True)
    return plan, replace(inquiry.matching, merge_evaluation=True)


def _one_shard(inquiry: Inquiry) -> _Design:
    """A collective that came before the figure need not have reduced it."""
    gaps = inquiry.table.figures.of("evaluation").values()
    # On TensorFlow one process may log for all replicas, and no collective is counted.
    is_unseen = inquiry.table.candidate.on_tensorflow and any(gap.sharded and not gap.ranks_apart for gap in gaps)
    if not (
        is_unseen or any(gap.shaken or (gap.sharded and gap.only_on_rank_0 and gap.entry.collectives) for gap in gaps)
    ):
        return None
    return inquiry.plan, replace(inquiry.matching, evaluate_rank=0, merge_evaluation=False)


_DESIGNS: dict[Question, Callable[[Inquiry], _Design]] = {
    Question.STRIPS: _strips,
    Question.PLACED: _placed,
    Question.REPEATABLE: _repeatable,
    Question.REDRAWN: _redrawn,
    Question.SAME_SAMPLES: _same_samples,
    Question.BLIND: _blind,
    Question.WOKEN: _woken,
    Question.RECURS: _recurs,
    Question.ORDER: _order,
    Question.ROUNDING: _rounding,
    Question.REPLAY: _replay,
    Question.REDEAL: _redeal,
    Question.ALONE: _alone,
    Question.STEADY: _steady,
    Question.WHOLE_EVALUATION: _whole_evaluation,
    Question.SHAKEN: _shaken,
    Question.ONE_SHARD: _one_shard,
}
