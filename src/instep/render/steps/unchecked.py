"""What a pass says nothing about."""

from collections.abc import Iterator

from instep.records.facts import Applied
from instep.render.steps.phrases import some
from instep.render.steps.undecided import source
from instep.stepcheck.comparison import Comparison
from instep.stepcheck.diagnosis import Diagnosis
from instep.stepcheck.inquiry import WIDENED
from instep.stepcheck.measure.table import Table
from instep.stepcheck.rules.unexplained import OtherDraws, TooCoarse
from instep.stepcheck.sides import Side

_SPLIT = "whether the loss depends on how the batch is split"


def topics(diagnosis: Diagnosis) -> list[str]:
    comparison = diagnosis.comparison
    found = [*_by_other_references(comparison), *_of_the_steps(diagnosis), *_of_figures(comparison)]
    return [*found, *_beyond_the_budget(comparison), "trained weights", "checkpoints"]


def has_evaluated(side: Side) -> bool:
    return side.facts.evaluates or any(not one.training and one.finished for one in side.traces[0].passes)


def _by_other_references(comparison: Comparison) -> Iterator[str]:
    table, replay = comparison.table, comparison.table.replay
    agreeing, changed = replay.agreeing if replay else [], set(table.candidate.facts.controls)
    if comparison.not_joined:
        what = "rates, updates and logged figures" if agreeing else "anything"
        yield f"{what} against one process, which broke ({comparison.not_joined.rstrip('.')})"
        if table.candidate.is_split:
            yield "whether the parts compute what the whole model does"
    if comparison.is_alone:
        yield _SPLIT
    if (layout := table.candidate.layout) and layout.by_position:
        yield "weights that several ranks of one model hold"
    if layout and table.rows and layout.recorded[0].steps[0].buffer.keys() - table.rows[0].ours[0].buffer.keys():
        yield "buffers that belong to a rank's part"
    for one in comparison.set_aside[:1]:
        if isinstance(one, OtherDraws):
            yield f"{_SPLIT}, as one batch can't have the ranks' draws in {source(one)}"
        elif isinstance(one, TooCoarse) or table.candidate.is_coarse:
            yield f"{_SPLIT}, beyond what half precision shows"
        else:
            yield f"{_SPLIT}, as one process can't be given the ranks' samples at once"
    own = ["half precision"] * bool(WIDENED & changed)
    if Applied.UNCOMPILED in changed:
        yield "compiled code, in which the ranks' collectives can't be seen"
    own += ["dropout"] * (Applied.NO_DROPOUT in changed)
    if own and not agreeing:
        yield " and ".join(own) + ", as a collective feeds the loss" * bool(replay and replay.collectives)
    if agreeing and (missed := set(table.candidate.ranks) - {rank for step in agreeing for rank in step.ranks}):
        yield f"a replay of rank{'s' * (len(missed) > 1)} {', '.join(map(str, sorted(missed)))}"


def _of_the_steps(diagnosis: Diagnosis) -> Iterator[str]:
    table, candidate = diagnosis.table, diagnosis.table.candidate
    other = "the reference" if diagnosis.reference else "the stored trace"
    if (until := table.updates_until) is not None:
        yield f"updates against {other}'s" + f" from step {until} on" * (until > 0)
    if candidate.facts.clips and not any(step.before_clipping for steps in candidate.records for step in steps):
        yield "clipping, which never engaged"
    if (same := table.samples.same_batches) and same.on_purpose:
        yield "overlap between the ranks' samples, as they share prompts on purpose"
    if table.reference.steps < candidate.steps:
        yield f"steps after {other}'s last, step {table.reference.steps - 1}"


def _of_figures(comparison: Comparison) -> Iterator[str]:
    tables: list[Table] = [comparison.table, *filter(None, [comparison.ends])]
    sides, figures = [table.candidate for table in tables], [table.figures for table in tables]
    if not sides[0].traces[0].logged and any(trace.logged for trace in sides[0].traces):
        yield "figures that rank 0 doesn't log"
    elif any(map(has_evaluated, sides)) and not any(side.traces[0].logged for side in sides):
        yield "the evaluation's figures, as none reaches a logger"
    matched = {name for one in figures for name in one.matched}
    shaken = {name for one in figures for name, gap in one.gaps.items() if gap.shaken}
    if names := {name for one in figures for name in one.skipped} - matched:
        yield f"logged {some(names)}, as the sides evaluated other samples or noise"
    if names := shaken | {name for one in figures for name in one.unproven} - matched:
        yield f"logged {some(names)}, whose values prove nothing"
    if names := {name for one in figures for name, gap in one.of("evaluation").items() if gap.is_in_doubt} - shaken:
        yield f"logged {some(names)}, which may go by a batch size that the reference was not told"
    if names := {name for one in figures for name in one.of("unknown")}:
        yield f"logged {some(names)}, which no evaluation was seen to feed"


def _beyond_the_budget(comparison: Comparison) -> Iterator[str]:
    first, side = comparison.table.candidate, (comparison.ends or comparison.table).candidate
    if not (end := first.traces[0].end) or end.reason != "budget":
        return
    yield f"steps after {first.steps}"
    has_ended = (end := side.traces[0].end) and end.reason != "budget"
    if first.has_uneven_epochs and not has_ended:
        yield "the training's end, where ranks whose epochs differ in length may wait for each other"
    epochs = [one for one in side.traces[0].passes if one.training]
    missed = ["the end of an epoch"] * bool(epochs and not has_ended and not side.records[-1][0].epoch)
    missed += ["evaluation"] * (not has_evaluated(first) and not has_evaluated(side) and not has_ended)
    if missed and comparison.ends_not_reached:
        yield f"{' and '.join(missed)}, as the script broke on short epochs ({comparison.ends_not_reached.rstrip('.')})"
    elif missed:
        yield " and ".join(missed)
