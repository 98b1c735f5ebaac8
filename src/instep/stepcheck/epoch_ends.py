"""What lies beyond the budget in a long epoch: its last batch, the evaluation, and the next epoch.

A further pair gets there in a few steps, with the middle of each epoch left out. That is not the script as written, so
it can only add findings that don't depend on an epoch's length, and if it breaks, they go unchecked.
"""

from dataclasses import replace

from instep.launch.samples import batches_per_step
from instep.records.facts import Applied
from instep.records.plan import Plan
from instep.stepcheck.comparison import Comparison
from instep.stepcheck.evidence import Evidence, Reading
from instep.stepcheck.inquiry import Inquiry, Question
from instep.stepcheck.measure.table import Table
from instep.stepcheck.rules.missing_samples import EndsEarly
from instep.stepcheck.rules.schedule import RateDiffers, RateScaled, ScheduleDiffers
from instep.stepcheck.sides import Side

_STEPS = 9  # three epochs of three
_MOST_BUDGETS = 5  # that are spent on a whole epoch, where the script can't run on short ones
_SETTLED = frozenset({Question.REPEATABLE, Question.REDRAWN, Question.WOKEN, Question.REPLAY, Question.ALONE})


def next_plan(first: Inquiry, tried: Plan | None = None, crashed: Side | None = None) -> Plan | None:
    """The plan that reaches a second epoch, or the one to try after `tried` has crashed."""
    trace = first.table.candidate.traces[0]
    epoch = next((one for one in trace.passes if one.training), None)
    if not (epoch and epoch.length and trace.end and trace.end.reason == "budget"):
        return None
    if trace.steps[-1].epoch and not first.table.candidate.has_uneven_epochs:  # which hang only when the training ends
        return None
    if first.faults or any(one.weight == "undecided" for one in first.conclusion().evidence):
        return None
    stays_uncompiled = Applied.UNCOMPILED in trace.facts.controls
    plan = first.plan.confirming(False).controlling(shaken_evaluation=False, no_compile=stays_uncompiled)
    each = batches_per_step(trace)
    if tried is None or crashed is None:
        can_shorten = epoch.whole_samples is not None or (first.table.candidate.on_tensorflow and trace.facts.fit)
        return replace(plan, steps=_STEPS).controlling(short_epochs=True, accumulation=each) if can_shorten else None
    if not tried.controls.short_epochs:
        return None
    passes = (one for trace in crashed.traces for one in trace.passes if one.dropped and not one.training)
    if evaluations := sorted({one.loader for one in passes} - {epoch.loader, *tried.controls.whole_loaders}):
        return tried.controlling(whole_loaders=(*tried.controls.whole_loaders, *evaluations))
    steps = epoch.length // each + 3
    return replace(plan, steps=steps) if steps <= _MOST_BUDGETS * (plan.steps or 0) else None


def settled(first: Inquiry) -> frozenset[Question]:
    """The questions that the pair which reaches the ends need not ask again."""
    known = _SETTLED - {Question.ALONE} if first.table.candidate.on_tensorflow else _SETTLED  # for `EpochSizes`
    return known | ({Question.RECURS, Question.ROUNDING, Question.REDEAL} if _has_gaps(first.table) else set())


def merged(first: Comparison, ends: Comparison, *, other_arguments: bool) -> Comparison:
    found = list(ends.evidence)
    # The script has already made a whole budget of steps, so it doesn't end by counting them.
    if (end := ends.table.early_end) and end.is_short and end.is_in_doubt and not other_arguments:
        found.append(EndsEarly(step=end.steps, ranks=ends.table.candidate.ranks, end=end))
    known = {(one.cause, one.weight) for one in first.evidence}
    further = [one for one in found if (one.cause, one.weight) not in known and _holds(one, first.table)]
    further = [replace(one, record=None, step=in_whole_epochs(one.step or 0, ends.table.candidate)) for one in further]
    return replace(first, evidence=[*first.evidence, *further], ends=ends.table)


def _has_gaps(first: Table) -> bool:
    """That were excused. They come again, and hide any other."""
    return any(row.gradient_gap or row.other_samples for row in first.rows)


def _holds(one: Evidence, first: Table) -> bool:
    if isinstance(one, ScheduleDiffers):  # one that moves within an epoch may be sized by the epoch
        steps = first.candidate.traces[0].steps
        return not steps[-1].advances and {tuple(step.lr) for step in steps} == {
            tuple(step.lr) for step in steps if not step.step
        }
    if isinstance(one, Reading) and _has_gaps(first):
        return False
    return one.weight != "undecided" and not isinstance(one, RateDiffers | RateScaled)


def in_whole_epochs(step: int, candidate: Side) -> int:
    """The script's own number for a step of the short run."""
    trace = candidate.traces[0]
    epochs = [one for one in trace.passes if one.training and one.first_step < step]
    return step + sum(one.dropped for one in epochs if one.loader == epochs[0].loader) // batches_per_step(trace)
