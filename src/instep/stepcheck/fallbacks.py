"""A control answers for itself: the plans to try before a crash is put on the script."""

from dataclasses import replace

from instep.launch.samples import batches_per_step
from instep.records.facts import Applied
from instep.records.plan import Plan
from instep.stepcheck.inquiry import WIDENED
from instep.stepcheck.sides import Side


def without_a_control(plan: Plan, crashed: Side) -> Plan | None:
    """The plan without the likeliest control that took effect. None once only the pins are left to doubt."""
    controls, facts = plan.controls, crashed.facts
    if controls.smooth_kinks:
        return plan.controlling(smooth_kinks=False)
    if controls.float32 and WIDENED & set(facts.controls):
        return plan.controlling(float32=False)
    if controls.no_dropout and Applied.NO_DROPOUT in facts.controls:
        return plan.controlling(no_dropout=False)
    if controls.seeded_samples and facts.augmentation:
        return plan.controlling(seeded_samples=False)
    return None


def before_the_crash(plan: Plan, crashed: Side) -> Plan | None:
    """For a script that runs without pins, such as one that asserts that it has learned something."""
    steps = min((trace.steps[-1].step if trace.steps else 0 for trace in crashed.traces), default=0)
    return replace(plan, steps=steps) if steps else None


def better_accumulation(candidate: Side, assumed: int) -> int | None:
    """The batches per step to train the candidate again with, if the assumed count doesn't fit its shortened epochs."""
    passes = candidate.traces[0].passes if candidate.traces else []
    shortened = next((one for one in passes if one.training and one.dropped and one.fingerprints), None)
    if shortened is None:
        return None
    count = batches_per_step(candidate.traces[0])
    if not candidate.traces[0].steps or count >= (shortened.length or 0):  # the epoch ended before the accumulation did
        return assumed * 8
    return count if shortened.dropped % count else None
