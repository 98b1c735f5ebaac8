"""A reference that trains on the candidate's samples, with the same global batch. Every check gets its own here."""

import math
from contextlib import AbstractContextManager
from dataclasses import replace
from statistics import fmean

from instep.launch import teams
from instep.launch.counting import Way
from instep.launch.matching import Matching, corrected, reference_plan
from instep.launch.samples import same_data
from instep.launch.training import Runner, Running
from instep.records.facts import Facts
from instep.records.folders import write_whole
from instep.records.plan import Plan
from instep.records.reference import ReferencePlan
from instep.records.setups import Setup, Training
from instep.records.trace import RankTrace

_MOST_ATTEMPTS = 8
_AS_A_MEAN = 0.6  # of the reference's first loss. A rank's share of a sum is a half at most
_WITH_A_PENALTY = 0.99  # Keras scripts add theirs to the loss, and it does not grow with the batch


def train_reference(runner: Runner, setup: Setup, candidate: Training, name: str = "reference") -> Training:
    """A full run of the reference."""
    reference = follow(runner, name, setup, candidate, Plan(is_timed=candidate.plan.is_timed), Matching())[0]
    if option := Facts.of_any(trace.facts for trace in reference.traces).given_option:
        runner.remark(f"The reference ran with {option}, for the same global batch.")
    return reference


def follow(
    runner: Runner,
    name: str,
    setup: Setup,
    candidate: Training,
    plan: Plan,
    matching: Matching,
    waiting: Running | None = None,
    *,
    corrects: bool = True,
) -> tuple[Training, Matching]:
    """Trains the reference, and again if its first step shows that the batch must be split another way.

    `waiting` is a reference that was started beside the candidate, and waits for its plan.
    """
    if not candidate.traces:
        return runner.train(name, setup, plan), matching
    failures: list[Training] = []
    for attempt in range(_MOST_ATTEMPTS + 1):
        last_try = attempt == _MOST_ATTEMPTS or matching.batches != 1 or matching.widen or matching.is_final
        wanted = reference_plan(candidate, setup, matching, same_batch=plan.controls.pinned_weights, last_try=last_try)
        if waiting:
            reference, waiting = _release(waiting, wanted), None
        else:
            with start_reference(runner, name, setup, plan, matching) as running:
                reference = _release(running, wanted)
        failures += [reference] * (reference.status == "crashed" and not reference.files.messages("count"))
        better = corrected(matching, candidate, reference) if corrects else None
        cut_short = any(trace.facts.wrong_batch for trace in reference.traces)
        if better is None and not cut_short:
            break
        matching = better or replace(matching, is_final=True)
    if matching.counted_by and reference.ok:
        option, argument = matching.counted_by
        how = option or f"place {(argument or 0) + 1} of the arguments that `spawn` passes on"
        runner.remark(f"The reference got its number of ranks through {how}.")
    return (failures[0] if failures and reference.status == "crashed" else reference), matching


def start_reference(
    runner: Runner, name: str, setup: Setup, plan: Plan, matching: Matching
) -> AbstractContextManager[Running]:
    option, argument = matching.counted_by or Way()
    observed = replace(plan.observed, sample_copies=False, tape=False)
    plan = replace(
        plan, is_reference=True, observed=observed, spare_devices=matching.spare_devices, count_argument=argument
    )
    return runner.start(name, replace(setup, args=(*setup.args, option, str(setup.ranks))) if option else setup, plan)


def _release(reference: Running, wanted: ReferencePlan) -> Training:
    write_whole(reference.files.reference_plan, wanted.to_json())
    return reference.wait()


def differs_by_design(candidate: Training, reference: Training) -> list[str]:
    """Why two healthy full runs would log other numbers."""
    facts = Facts.of_any(trace.facts for side in (candidate, reference) for trace in side.traces)
    if not candidate.traces or not reference.traces:
        return []
    reasons = []
    same_script = reference.setup.is_but_for_its_ranks(candidate.setup)
    if len(candidate.traces) != len(reference.traces):
        if facts.dropout:
            reasons.append("dropout draws other masks on each side")
        elif unmatched := facts.unmatched_draws:
            reasons.append(f"each side draws its own random numbers in {unmatched[0]}")
        if facts.batchnorm:
            reasons.append("BatchNorm takes its statistics over one rank's batch")
        if facts.instancenorm:
            reasons.append("InstanceNorm keeps running statistics of one rank's samples")
        if facts.augmentation:
            reasons.append("random augmentation draws differently on each side")
        if facts.enlarged and same_script:
            reasons += _depend_on_the_batch_size(candidate, reference)
    firsts = [[one.steps[0] for one in teams.readers(side.traces) if one.steps] for side in (candidate, reference)]
    fingerprinted = all(any(step.fetched or step.inputs for step in steps) for steps in firsts)
    if not reasons and same_script and fingerprinted and not same_data(*firsts):
        reasons.append("the reference could not be given the candidate's samples")
    return reasons


def _depend_on_the_batch_size(candidate: Training, reference: Training) -> list[str]:
    """The reference's script believes its batches to be smaller than they are."""
    remedy = "by a batch size that the reference was not told: give it the global batch in `reference: {args: [...]}`"
    pairs = list(zip(candidate.traces[0].steps, reference.traces[0].steps, strict=False))
    losses = [[trace.steps[0].loss or 0.0 for trace in side.traces if trace.steps] for side in (candidate, reference)]
    is_keras = candidate.is_keras
    if pairs and abs(fmean(losses[0])) < abs(fmean(losses[1])) * (_WITH_A_PENALTY if is_keras else _AS_A_MEAN):
        return [f"the loss seems to be a sum, or to be divided {remedy}"]
    if all(ours.advances == theirs.advances for ours, theirs in pairs) and any(a.lr != b.lr for a, b in pairs):
        return [f"the learning rate seems to be set {remedy}"]
    if is_keras and (counted := _counted_otherwise(candidate.traces[0], reference.traces[0], len(candidate.traces))):
        return [f"{counted} {remedy}"]
    return []


def _counted_otherwise(ours: RankTrace, theirs: RankTrace, ranks: int) -> str:
    """A loop of a Keras script's own has no loader whose length it could be told."""
    counted = "the batches of an epoch or an evaluation seem to be counted"
    if len(ours.steps) < len(theirs.steps):
        return counted
    for one, other in zip(*([one for one in trace.passes if one.finished] for trace in (ours, theirs)), strict=False):
        size = (one.batch_size or 0) * ranks
        # Either side's last batch may be short.
        if not (one.batches - 1) * size < other.batches * (other.batch_size or 0) <= one.batches * size:
            return counted
    figures = [{one.name: one.value for one in reversed(trace.logged)} for trace in (ours, theirs)]
    for name in figures[0].keys() & figures[1].keys():
        ratio = figures[0][name] / figures[1][name] if figures[1][name] else 1.0
        if any(math.isclose(ratio, count, rel_tol=0.01) for count in (ranks, 1 / ranks)):
            return f"{name} seems to be scaled"
    return ""
