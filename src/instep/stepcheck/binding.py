"""Which reference is binding. Each answers one question, and a gap that one may have made itself needs another."""

import math
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from instep.launch.samples import same_inputs
from instep.stepcheck.comparison import Comparison
from instep.stepcheck.evidence import Evidence, InTensors
from instep.stepcheck.measure import rounding
from instep.stepcheck.measure.penalties import is_a_sum_and_a_penalty
from instep.stepcheck.measure.replay import Replay
from instep.stepcheck.measure.table import Table
from instep.stepcheck.rules.clipping import ClippedOtherwise
from instep.stepcheck.rules.nothing_compared import NothingCompared
from instep.stepcheck.rules.other_samples import OtherSamples
from instep.stepcheck.rules.replay import OfAReplay
from instep.stepcheck.rules.scale import Scaled
from instep.stepcheck.rules.unexplained import JoinedByRows, LossDiffers, OtherDraws, TooCoarse
from instep.stepcheck.sides import Side, norm

_NOT_JOINED = (OtherSamples, OtherDraws, JoinedByRows, TooCoarse)


@dataclass(kw_only=True)
class GrowsWithTheBatch(Evidence):
    """The loss is a sum, or is divided by a batch size that the joined reference was not told."""

    cause = "gradient-scale"
    stage = "gradient"
    weight = "note"


@dataclass(kw_only=True)
class MayGrowWithTheBatch(Evidence):
    """No other reference could tell that from a fault."""

    cause = "gradient-scale"
    stage = "gradient"
    weight = "undecided"


def in_doubt(comparison: Comparison) -> InTensors | None:
    """A finding that the reference's larger batch would explain, in a script that goes by its own batch size."""
    table = comparison.table
    for one in comparison.evidence if table.reference.facts.enlarged else ():
        if isinstance(one, Scaled | LossDiffers) and one.record is not None:
            losses, larger = table.rows[one.record].losses, table.reference.facts.enlarged
            if losses is None or losses.are_equal or not losses.reference:
                continue
            is_short = not isinstance(one, Scaled) or 0.98 / larger < one.factor < 1
            if is_short and abs(losses.candidate) < abs(losses.reference):
                return one
    return None


def goes_by_a_fixed_batch_size(table: Table) -> bool:
    """The reference divides its larger batch by a rank's size. Agreeing with that would be the fault."""
    if not table.rows or not table.reference.facts.enlarged:
        return False
    ours, theirs = table.rows[0].ours[0], table.rows[0].theirs[0]
    return bool({ours.samples, ours.samples / max(1, ours.backwards)} - {1} & set(ours.divisors) & set(theirs.divisors))


def may_hide_a_draw(comparison: Comparison) -> LossDiffers | None:
    """Another loss from the same samples may come from a generator of the script's own, which the probe can't see."""
    table = comparison.table
    found = (one for one in comparison.evidence if isinstance(one, LossDiffers) and one.record is not None)
    return next((one for one in found if table.rows[one.record or 0].ours[0].fetched), None)


def is_not_joined(comparison: Comparison) -> bool:
    """Whether the reference could not do on one batch what the ranks did on theirs."""
    return any(isinstance(one, _NOT_JOINED) or _is_too_coarse(one, comparison.table) for one in comparison.evidence)


def weigh(comparison: Comparison, *, replay_may_decide: bool) -> Comparison:
    """A replay compares the script with itself, so it can't stand in for a reference that the user has chosen."""
    comparison = _with_hidden_draws(comparison)
    table, found = comparison.table, comparison.evidence
    replayed = [one for one in found if isinstance(one, OfAReplay)]
    if (doubted := in_doubt(comparison)) and not replayed and (kind := _excuse(doubted, table)):
        place: dict[str, Any] = {"step": doubted.step, "record": doubted.record, "ranks": doubted.ranks}
        excuse = kind(**place)
        if _clips_its_own(table.candidate, doubted.record or 0):  # a fault that the larger batch would hide
            excuse = ClippedOtherwise(**place, count=doubted.count, total=doubted.total, before_the_reduction=True)
        found = [excuse if one is doubted else one for one in found]
    joined = [
        one for one in found if one.weight == "fault" and one.stage in ("loss", "gradient") and one not in replayed
    ]
    found = [one for one in found if one not in replayed[0 if joined else 1 :]]
    if replay_may_decide and table.replay and table.replay.agreeing and is_not_joined(comparison):
        unanswered: list[Evidence] = [one for one in found if isinstance(one, (*_NOT_JOINED, NothingCompared))]
        return replace(comparison, evidence=[one for one in found if one not in unanswered], set_aside=unanswered)
    return replace(comparison, evidence=found)


def _with_hidden_draws(comparison: Comparison) -> Comparison:
    replay, one = comparison.table.replay, may_hide_a_draw(comparison)
    if not (one and replay and replay.replaced):
        return comparison
    row = comparison.table.rows[one.record or 0]
    if replay.collectives and same_inputs(row.ours, row.theirs):  # what was replaced may be their result
        return comparison
    hidden = OtherDraws(step=one.step, record=one.record, count=one.count, total=one.total, call=None)
    return replace(comparison, evidence=[hidden if other is one else other for other in comparison.evidence])


def _clips_its_own(side: Side, record: int) -> bool:
    """Whether the ranks' gradients were apart when they were clipped, and that changed their mean."""
    names = list(side.records[record][0].before_clipping)
    before, after = (side.sketches(record, field, names) for field in ("before_clipping", "gradient"))
    limits = rounding.gradient_limits(norm(before).mean(axis=0), coarse=side.is_coarse)
    return bool(rounding.ranks_apart(before).any() and (norm(before.mean(axis=0) - after[0]) > limits).any())


def _is_too_coarse(one: Evidence, table: Table) -> bool:
    return isinstance(one, NothingCompared) and one.reason == "too-noisy" and table.candidate.is_coarse


def _excuse(doubted: InTensors, table: Table) -> type[Evidence] | None:
    if isinstance(doubted, LossDiffers) and table.depends_on_the_deal:
        return None
    lacks_a_redeal = isinstance(doubted, LossDiffers) and table.depends_on_the_deal is None
    lacks_a_redeal = lacks_a_redeal and not is_a_sum_and_a_penalty(table)
    if lacks_a_redeal or not (table.replay and table.replay.steps):
        return MayGrowWithTheBatch
    if not _is_as_large_alone(table.replay, table.candidate.readers.world):
        return None
    if isinstance(doubted, LossDiffers) and _differs_on_a_ranks_batch_too(table.replay, table):
        return MayGrowWithTheBatch if table.replay.collectives else None
    return GrowsWithTheBatch


def _differs_on_a_ranks_batch_too(replay: Replay, table: Table) -> bool:
    """One process's loss is about as far from the ranks' there as on the joined batch, so its size explains nothing."""
    joined = [row.losses.candidate / row.losses.reference for row in table.rows if row.losses and row.losses.reference]
    alone = [1.0 if step.agrees else step.loss_ratio or 1.0 for step in replay.steps]
    return fmean(abs(ratio - 1) for ratio in alone) > fmean(abs(ratio - 1) for ratio in joined) / 4


def _is_as_large_alone(replay: Replay, ranks: int) -> bool:
    """Where a collective keeps a replay from agreeing, its loss still shows whether the rank count divides it."""
    if any(step.binds_a_count for step in replay.agreeing):
        return True
    ratios = [abs(step.loss_ratio) for step in replay.steps if step.loss_ratio]
    return bool(ratios) and math.prod(ratios) ** (1 / len(ratios)) > ranks**-0.5
