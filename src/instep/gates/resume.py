"""Whether a restarted training continues as the unbroken one did, and if not, what its checkpoint lacks."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from instep.probe.checkpoints import Sketches, Turn
from instep.records.results import Finding, Stage

# State that was saved and loaded has the same bits; this leaves room for the sketch's own rounding.
RESTORED = 1e-5
# The ranks' gradients may be added in another order after a restart. As a fraction of how far the weights moved.
CONTINUED = 0.05

Run = list[list[Turn]]  # by rank

_CAUSES: dict[str, tuple[Stage, str]] = {
    "weights-not-restored": ("init", "Save model.state_dict(), and load it on every rank before the first step."),
    "optimizer-state": ("update", "Save optimizer.state_dict(), and load it on every rank after making the scheduler."),
    "sampler-state": (
        "data",
        "Save the epoch and the position in it. On a restart, call set_epoch with that epoch and skip the batches "
        "that were done. If the order or the data come from a random generator, save its state too.",
    ),
    "scheduler-state": ("lr", "Save and load scheduler.state_dict(), or the step count from which the rate is set."),
    "progress-state": ("control", "Save the count of steps or epochs, and go on from the next one."),
    "other-state": ("update", "Look for a counter, loss scaler or running figure that lives outside the checkpoint."),
    "random-state": ("data", "For an exact continuation, save every rank's torch, NumPy and `random` states."),
}


@dataclass
class Restart:
    """What one restart showed."""

    step: int | None  # from which it went on; None if it began anew
    compared: int = 0  # steps
    findings: list[Finding] = field(default_factory=list)


def gap(one: Sequence[float], other: Sequence[float]) -> float:
    """The distance between two sketches, as a fraction of the larger. Infinite if either is not finite."""
    if len(one) != len(other) or not all(map(math.isfinite, [*one, *other])):
        return math.inf
    return math.dist(one, other) / (max(math.hypot(*one), math.hypot(*other)) or 1.0)


def judge_restart(unbroken: Run, restarted: Run, killed_at: int, *, whole: bool, adaptive: bool) -> Restart:
    """`killed_at` counts turns. `whole`: both ran to the script's own end. `adaptive`: the rate follows a metric."""
    if not all(restarted):
        step = unbroken[0][killed_at].step
        return Restart(step, 0, [_finding("progress-state", step, "The restarted training makes no step at all.")])
    start = _resumed_from(unbroken[0], restarted[0][0], killed_at)
    anew = not _differing(unbroken[0][0].weights, restarted[0][0].weights) and not restarted[0][0].optimizer
    if anew and _same_samples(unbroken[0][0], restarted[0][0]) and len(restarted[0]) >= _least_if_anew(unbroken, whole):
        return Restart(None)
    pairs = [list(zip(ours[start:], theirs, strict=False)) for ours, theirs in zip(unbroken, restarted, strict=True)]
    faults = [*_restored_state(pairs), *_samples(pairs)]
    # From here on, a difference may be the effect of one that is named already.
    noisy = _randomness_differs(unbroken[0], pairs)
    faults += _rates(pairs, {fault.cause for fault in faults}, first_only=adaptive and (noisy or bool(faults)))
    if not faults and not noisy:
        faults += _continuation(pairs)
    step, left, made = unbroken[0][start].step, _steps(unbroken[0][start:]), _steps(restarted[0])
    if not faults and whole and left != made and not (noisy and adaptive):
        message = f"The restarted training makes {made} steps, where the unbroken one had {left} left."
        faults.append(_finding("progress-state", step + min(left, made), message))
    if not faults and (noisy or any(a.drew and a.generators != b.generators for a, b in pairs[0])):
        effect = "so the weights were compared only at the restart" if noisy else "so dropout's masks would differ"
        faults.append(_finding("random-state", step, f"The random generators' state is not restored, {effect}."))
        faults[-1].severity = "note"
    return Restart(step, min(left, made), faults)


_Pairs = list[list[tuple[Turn, Turn]]]  # by rank: the unbroken run's turn, and the restarted one's


def _least_if_anew(unbroken: Run, whole: bool) -> int:
    """A script that skips the epochs that it has done, and loads nothing, is shorter than one that begins anew."""
    return len(unbroken[0]) if whole else 0


def _steps(turns: list[Turn]) -> int:
    return turns[-1].step - turns[0].step + 1


def _resumed_from(unbroken: list[Turn], first: Turn, killed_at: int) -> int:
    """The turn after the checkpoint that the restart looks most like. That need not be the latest one."""

    def likeness(place: int) -> tuple[int, bool, bool, int]:
        turn = unbroken[place]
        lost = len(_differing(turn.weights, first.weights)) + len(_differing(turn.optimizer, first.optimizer))
        return (
            len(turn.weights) + len(turn.optimizer) - lost,
            turn.weights == first.weights,
            _same_samples(turn, first),
            place,
        )

    return max((place for place, turn in enumerate(unbroken[: killed_at + 1]) if turn.saved), key=likeness)


def _differing(ours: Sketches, theirs: Sketches, limit: float = RESTORED) -> list[str]:
    return [name for name in ours if gap(ours[name], theirs.get(name, [])) > limit]


def _same_samples(ours: Turn, theirs: Turn) -> bool:
    """Random augmentation changes the inputs, but neither the indices nor all of the labels."""
    if ours.inputs == theirs.inputs and any(ours.inputs):
        return True
    if not ours.indices:
        return ours.inputs == theirs.inputs
    labelled_alike = not ours.labels or any(a == b for a, b in zip(ours.labels, theirs.labels, strict=False))
    return ours.indices == theirs.indices and labelled_alike


def _randomness_differs(unbroken: list[Turn], pairs: _Pairs) -> bool:
    """Whether draws outside the models, which instep leaves alone, came out otherwise after the restart."""
    if any(ours.inputs != theirs.inputs for rank in pairs for ours, theirs in rank):
        return True
    draws_every_step = all(a.generators != b.generators for a, b in pairwise(unbroken) if a.step != b.step)
    return draws_every_step and any(ours.generators != theirs.generators for rank in pairs for ours, theirs in rank[:4])


def _restored_state(pairs: _Pairs) -> Iterator[Finding]:
    for cause, part in (("weights-not-restored", "weights"), ("optimizer-state", "optimizer")):
        # An optimizer's first turn finds what the checkpoint gave it.
        firsts = [
            (rank, a, b) for rank, each in enumerate(pairs) for a, b in each if b.first and a.weights and b.weights
        ]
        wrong = [
            (rank, a, b, names) for rank, a, b in firsts if (names := _differing(getattr(a, part), getattr(b, part)))
        ]
        if wrong:
            _, ours, theirs, names = wrong[0]
            tensor, _, entry = names[0].partition(":")
            count = f"{len(names)} of {len(getattr(ours, part))} tensors differ"
            if part == "weights":
                message = f"The weights are not restored: {count} from the unbroken run's, such as {tensor}."
            elif theirs.optimizer:
                message = f"The optimizer's state is not restored: {count}, such as {entry} of {tensor}."
            else:
                entries = ", ".join(dict.fromkeys(name.rpartition(":")[2] for name in names))
                message = f"The optimizer's state is not restored: it starts empty, without its {entries}."
            yield _finding(cause, ours.step, message, sorted({rank for rank, *_ in wrong}), tensor)


def _samples(pairs: _Pairs) -> Iterator[Finding]:
    firsts = [next((a.step for a, b in rank if not _same_samples(a, b)), math.inf) for rank in pairs]
    if (step := min(firsts)) < math.inf:
        ranks = [rank for rank, first in enumerate(firsts) if first == step]
        message = "The sampler's state is not restored: the restarted training reads other samples in this step."
        yield _finding("sampler-state", int(step), message, ranks)


def _rates(pairs: _Pairs, known: set[str], *, first_only: bool) -> Iterator[Finding]:
    for rank, each in enumerate(pairs):
        for ours, theirs in each[:1] if first_only or "sampler-state" in known else each:
            if len(ours.lr) == len(theirs.lr) and all(
                gap([a], [b]) < 1e-6 for a, b in zip(ours.lr, theirs.lr, strict=True)
            ):
                continue
            rates = f"the rate is {_listed(theirs.lr)}, where the unbroken run has {_listed(ours.lr)}"
            if not (theirs.first and ours.schedulers and ours.schedulers == theirs.schedulers):
                yield _finding("scheduler-state", ours.step, f"The scheduler's state is not restored: {rates}.", [rank])
            elif "optimizer-state" not in known:  # the scheduler has its count, but the rate lives in the optimizer
                yield _finding("optimizer-state", ours.step, f"The optimizer's state is not restored: {rates}.", [rank])
            return


def _continuation(pairs: _Pairs) -> Iterator[Finding]:
    ours, theirs = pairs[0][0]
    # A checkpoint commonly holds rank 0's running statistics alone.
    if names := _differing(ours.buffers, theirs.buffers, 10 * RESTORED):
        message = (
            f"The model's buffers are not restored: {len(names)} of {len(ours.buffers)} differ, such as {names[0]}."
        )
        yield _finding("weights-not-restored", ours.step, message, [0], names[0])
        return
    for rank, each in enumerate(pairs):
        origin: Sketches = {}
        for ours, theirs in each:
            origin = {**ours.weights, **origin}
            names = [name for name in ours.weights if name in theirs.weights]
            apart = {name: math.dist(ours.weights[name], theirs.weights[name]) for name in names}
            moved = math.hypot(*(math.dist(ours.weights[name], origin[name]) for name in names))
            rounding = RESTORED / 10 * math.hypot(*(math.hypot(*origin[name]) for name in names))
            if not (distance := math.hypot(*apart.values())) <= CONTINUED * moved + rounding and moved:
                message = (
                    "Weights, optimizer state, samples and rate are restored, yet the weights then part from the "
                    f"unbroken run's, by {distance / moved:.0%} of the way that they have moved."
                )
                finding = _finding("other-state", ours.step - 1, message, [rank], max(apart, key=apart.__getitem__))
                finding.observed, finding.limit = distance / moved, CONTINUED
                yield finding
                return


def _listed(rates: list[float]) -> str:
    return ", ".join(f"{rate:.6g}" for rate in rates)


def _finding(cause: str, step: int, message: str, ranks: Sequence[int] = (), tensor: str | None = None) -> Finding:
    stage, hint = _CAUSES[cause]
    return Finding(cause=cause, stage=stage, message=message, hint=hint, step=step, ranks=list(ranks), tensor=tensor)
