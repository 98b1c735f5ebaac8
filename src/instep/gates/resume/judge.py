"""Whether a restarted training continues as the unbroken one did, and if not, what its checkpoint lacks."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

from instep.gates.resume.comparing import (
    CAUSES,
    Pairs,
    Run,
    continuation,
    differing,
    fault_of,
    from_turn,
    lost_buffers,
    lost_state,
    note_of,
    other_length,
    other_rates,
    other_samples,
    same_samples,
    tensors_kept,
)
from instep.gates.resume.keras import HINTS, judge_under_keras, only_builds
from instep.probe.checkpoints import Turn
from instep.records.results import Finding


@dataclass
class Restart:
    """What one restart showed."""

    step: int | None  # from which it went on; None if it began anew
    compared: int = 0  # steps
    findings: list[Finding] = field(default_factory=list)


def judge_restart(
    unbroken: Run,
    restarted: Run,
    killed_at: int,
    *,
    whole: bool,
    adaptive: bool,
    keras: bool = False,
    stages: Sequence[int] = (),
) -> Restart:
    """`killed_at` counts turns. `whole`: both ran to the script's own end. `adaptive`: the rate follows a metric."""
    return with_hints(_judge(unbroken, restarted, killed_at, whole, adaptive, keras, stages), keras)


def with_hints(restart: Restart, keras: bool = False) -> Restart:
    for finding in restart.findings:
        finding.hint = finding.hint or (keras and HINTS.get(finding.cause)) or CAUSES[finding.cause][1]
    return restart


def _judge(
    unbroken: Run, restarted: Run, killed_at: int, whole: bool, adaptive: bool, keras: bool, stages: Sequence[int]
) -> Restart:
    if not all(restarted):
        step = unbroken[0][killed_at].step
        return Restart(step, 0, [fault_of("progress-state", step, "The restarted training makes no step at all.")])
    ours, theirs = unbroken[0][0], restarted[0][0]
    if keras and only_builds(unbroken[0][: killed_at + 1], restarted[0]):
        restarted = [[replace(rank[1], first=True), *rank[2:]] for rank in restarted]
    elif (
        not any(differing(a[0].weights, b[0].weights) for a, b in zip(unbroken, restarted, strict=True))
        and theirs.optimizer in ({}, ours.optimizer)
        and (keras or same_samples(ours, theirs))
        and len(restarted[0]) >= _least_if_anew(unbroken, whole and not ours.stops_early)
    ):
        return Restart(None)
    start = _resumed_from(unbroken[0], restarted[0][0], killed_at)
    pairs = [list(zip(*both, strict=False)) for both in zip(from_turn(unbroken, start), restarted, strict=True)]
    step, left, made = unbroken[0][start].step, _steps(unbroken[0][start:]), _steps(restarted[0])
    if keras:
        rate_before = unbroken[0][start - 1].lr
        return Restart(step, min(left, made), judge_under_keras(pairs, rate_before, left, made, whole, adaptive))
    faults = [*lost_state(pairs), *other_samples(pairs)]
    # From here on, a difference may be the effect of one that is named already.
    noisy = _randomness_differs(unbroken[0], pairs)
    faults += other_rates(pairs, {fault.cause for fault in faults}, first_only=adaptive and (noisy or bool(faults)))
    if not faults and not noisy:
        faults += [*lost_buffers(pairs, stages)] or continuation(pairs)
    if not faults and whole and left != made and not (noisy and adaptive):
        faults.append(other_length("progress-state", step, left, made))
    if not faults and (noisy or any(a.drew and a.generators != b.generators for rank in pairs for a, b in rank)):
        effect = "so the weights were compared only at the restart" if noisy else "so dropout's masks would differ"
        faults.append(note_of("random-state", step, f"The random generators' state is not restored, {effect}."))
    return Restart(step, min(left, made), faults)


def _least_if_anew(unbroken: Run, whole: bool) -> int:
    """A script that skips the epochs that it has done, and loads nothing, is shorter than one that begins anew."""
    return len(unbroken[0]) if whole else 0


def _steps(turns: list[Turn]) -> int:
    return turns[-1].step - turns[0].step + 1


def _resumed_from(unbroken: list[Turn], first: Turn, killed_at: int) -> int:
    """The turn after the checkpoint that the restart looks most like. That need not be the latest one."""

    def likeness(place: int) -> tuple[int, bool, bool, int]:
        turn = unbroken[place]
        return tensors_kept(turn, first), turn.weights == first.weights, same_samples(turn, first), place

    return max((place for place, turn in enumerate(unbroken[: killed_at + 1]) if turn.saved), key=likeness)


def _randomness_differs(unbroken: list[Turn], pairs: Pairs) -> bool:
    """Whether draws outside the models, which instep leaves alone, came out otherwise after the restart."""
    if any(ours.inputs != theirs.inputs for rank in pairs for ours, theirs in rank):
        return True
    draws_every_step = all(a.generators != b.generators for a, b in pairwise(unbroken) if a.step != b.step)
    return draws_every_step and any(ours.generators != theirs.generators for rank in pairs for ours, theirs in rank[:4])
