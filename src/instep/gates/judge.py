"""Hands a case's histories to one of its gates, unless a training broke."""

from dataclasses import replace
from typing import Any

from instep.gates.accuracy import check_accuracy
from instep.gates.full_runs import judge_speed, not_finite
from instep.gates.histories import Histories
from instep.gates.parity import check_parity
from instep.gates.registry import GATES
from instep.histories.tracks import Counterpart, tracks_of
from instep.launch.pairs import differs_by_design
from instep.launch.training import broken
from instep.records.facts import Facts
from instep.records.results import CheckResult, Verdict


def judge(histories: Histories, check: str, asked: Any = None) -> CheckResult:
    """`asked`: the options of a registered gate. Those of the other three are among the runs' own."""
    runs, options, gate = histories.runs, histories.runs.options, GATES.get(check)
    reads_histories = gate.reads_histories if gate else True
    for side in runs.sides if options.uses_reference(check) else [runs.candidate]:
        for training in side.seeds[:1] if gate else (*side.seeds, *(side.repeats if check == "speed" else ())):
            if not training.ok:
                return broken(check, side.name, training)
        if side.name in histories.unread and reads_histories and check != "speed":
            summary = f"The {side.name}'s history could not be read. {histories.unread[side.name]}"
            return CheckResult(check=check, verdict=Verdict.ERROR, summary=summary)
    if options.uses_reference(check) and options.has_reference and not runs.reference.seeds:
        summary = "The reference was not trained, so there was nothing to compare with."
        return CheckResult(check=check, verdict=Verdict.INCONCLUSIVE, summary=summary)
    for seed in histories.seeds["candidate"] if reads_histories else ():
        if failure := not_finite(seed, check):
            return failure
    if gate:
        return replace(gate.judge(histories, asked), check=check)
    if check == "speed":
        return judge_speed(runs)
    result = _judge_curves(histories, check)
    result.details += histories.notes
    return result


def _judge_curves(histories: Histories, check: str) -> CheckResult:
    runs, options = histories.runs, histories.runs.options
    if check == "accuracy":
        if len(runs.candidate.seeds) < len(options.seeds):
            if stopped := [each for each in runs.reference.seeds if not each.ok]:
                return broken(check, "reference", stopped[0])
            summary = f"Only {len(runs.candidate.seeds)} of the {len(options.seeds)} seeds were trained."
            return CheckResult(check=check, verdict=Verdict.INCONCLUSIVE, summary=summary)
        sides = _counterparts(histories, seeds=None)
        return check_accuracy(options.accuracy or {}, tracks_of(histories.seeds["candidate"]), sides)
    sides = _counterparts(histories, seeds=1)
    firsts = (training for side in runs.sides for training in side.seeds[:1])
    precisions = Facts.of_any(trace.facts for training in firsts for trace in training.traces).precisions
    if "reference" not in sides:
        return check_parity(options.parity or {}, sides, precisions=precisions)
    ours, theirs = runs.candidate.seeds[0], runs.reference.seeds[0]
    same_ranks = ours.setup.ranks == theirs.setup.ranks
    by_design = differs_by_design(ours, theirs)
    return check_parity(options.parity or {}, sides, same_ranks=same_ranks, by_design=by_design, precisions=precisions)


def _counterparts(histories: Histories, seeds: int | None) -> dict[str, Counterpart]:
    ours, theirs = histories.seeds["candidate"], histories.seeds["reference"]
    sides = {}
    if theirs:
        sides["reference"] = Counterpart("reference", tracks_of(theirs[:seeds]), tracks_of(ours[:seeds]))
    if baseline := histories.runs.baseline:
        sides["baseline"] = baseline.curves(ours)
    return sides
