"""Holds a restarted training's turns against the unbroken one's, one kind of state at a time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from instep.probe.checkpoints import RESTORED, Sketches, Turn, gap
from instep.records.results import Finding, Stage

# The ranks' gradients may be added in another order after a restart. As a fraction of how far the weights moved.
CONTINUED = 0.05

Run = list[list[Turn]]  # by rank

CAUSES: dict[str, tuple[Stage, str]] = {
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
    "parts-unplaced": (
        "control",
        "Keep the parts in DTensors or FSDP, under the same names on every rank count. Or leave `ranks` out.",
    ),
    "rate-unexplained": ("lr", "If the schedule depends on the rank count, check `resume` without `ranks` too."),
    "no-step": ("control", "Let it train for longer after its first checkpoint."),
    "callback-state": ("lr", "To go on exactly, save the callback's `best` and `wait`, and set them after a restart."),
}


Pairs = list[list[tuple[Turn, Turn]]]  # by rank: the unbroken run's turn, and the restarted one's


def from_turn(run: Run, place: int) -> Run:
    """Each rank's turns, from that of rank 0 on. The stages of a pipeline need not have as many in a step."""
    step = run[0][place].step
    earlier = sum(turn.step == step for turn in run[0][:place])
    return [[turn for turn in rank if turn.step >= step][earlier:] for rank in run]


def tensors_kept(ours: Turn, theirs: Turn) -> int:
    lost = len(differing(ours.weights, theirs.weights)) + len(differing(ours.optimizer, theirs.optimizer))
    return len(ours.weights) + len(ours.optimizer) - lost


def other_length(cause: str, step: int, left: int, made: int) -> Finding:
    message = f"The restarted training makes {made} steps, where the unbroken one had {left} left."
    return fault_of(cause, step + min(left, made), message)


def differing(ours: Sketches, theirs: Sketches, limit: float = RESTORED) -> list[str]:
    return [name for name in ours if gap(ours[name], theirs.get(name, [])) > limit]


def same_samples(ours: Turn, theirs: Turn) -> bool:
    """Random augmentation changes the inputs, but neither the indices nor all of the labels."""
    if ours.inputs == theirs.inputs and any(ours.inputs):
        return True
    if not ours.indices:
        return ours.inputs == theirs.inputs
    labelled_alike = not ours.labels or any(a == b for a, b in zip(ours.labels, theirs.labels, strict=False))
    return ours.indices == theirs.indices and labelled_alike


def lost_state(pairs: Pairs) -> Iterator[Finding]:
    for cause, part in (("weights-not-restored", "weights"), ("optimizer-state", "optimizer")):
        # An optimizer's first turn finds what the checkpoint gave it.
        firsts = [
            (rank, a, b) for rank, each in enumerate(pairs) for a, b in each if b.first and a.weights and b.weights
        ]
        wrong = [
            (rank, a, b, names) for rank, a, b in firsts if (names := differing(getattr(a, part), getattr(b, part)))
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
            yield fault_of(cause, ours.step, message, sorted({rank for rank, *_ in wrong}), tensor)


def other_samples(pairs: Pairs) -> Iterator[Finding]:
    firsts = [next((a.step for a, b in rank if not same_samples(a, b)), math.inf) for rank in pairs]
    if (step := min(firsts)) < math.inf:
        ranks = [rank for rank, first in enumerate(firsts) if first == step]
        message = "The sampler's state is not restored: the restarted training reads other samples in this step."
        yield fault_of("sampler-state", int(step), message, ranks)


def other_rates(pairs: Pairs, known: set[str], *, first_only: bool) -> Iterator[Finding]:
    for rank, each in enumerate(pairs):
        for ours, theirs in each[:1] if first_only or "sampler-state" in known else each:
            if len(ours.lr) == len(theirs.lr) and all(
                gap([a], [b]) < 1e-6 for a, b in zip(ours.lr, theirs.lr, strict=True)
            ):
                continue
            rates = f"the rate is {_listed(theirs.lr)}, where the unbroken run has {_listed(ours.lr)}"
            if not (theirs.first and ours.schedulers and ours.schedulers == theirs.schedulers):
                yield fault_of("scheduler-state", ours.step, f"The scheduler's state is not restored: {rates}.", [rank])
            elif "optimizer-state" not in known:  # the scheduler has its count, but the rate lives in the optimizer
                yield fault_of("optimizer-state", ours.step, f"The optimizer's state is not restored: {rates}.", [rank])
            return


def lost_buffers(pairs: Pairs, stages: Sequence[int] = ()) -> Iterator[Finding]:
    """A checkpoint commonly holds one rank's running statistics for each stage. TensorFlow's holds their mean."""
    stages = stages or [0] * len(pairs)
    for first in map(stages.index, dict.fromkeys(stages)):
        ours, theirs = pairs[first][0]
        peers = (rank[0][0].buffers for rank, stage in zip(pairs, stages, strict=True) if stage == stages[first])
        everyone = [buffers for buffers in peers if buffers.keys() == ours.buffers.keys()]
        names = [name for name in ours.buffers if not _is_any_of(theirs.buffers.get(name, []), name, everyone)]
        if names:
            count = f"{len(names)} of {len(ours.buffers)} differ"
            message = f"The model's buffers are not restored: {count}, such as {names[0]}."
            yield fault_of("weights-not-restored", ours.step, message, [first], names[0])
            return


def _is_any_of(sketch: list[float], name: str, everyone: list[Sketches]) -> bool:
    held = [buffers[name] for buffers in everyone]
    mean = [sum(column) / len(column) for column in zip(*held, strict=True)]
    return any(gap(each, sketch) <= 10 * RESTORED for each in [*held, mean])


def continuation(pairs: Pairs) -> Iterator[Finding]:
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
                finding = fault_of("other-state", ours.step - 1, message, [rank], max(apart, key=apart.__getitem__))
                finding.observed, finding.limit = distance / moved, CONTINUED
                yield finding
                return


def _listed(rates: list[float]) -> str:
    return ", ".join(f"{rate:.6g}" for rate in rates)


def fault_of(cause: str, step: int, message: str, ranks: Sequence[int] = (), tensor: str | None = None) -> Finding:
    return Finding(cause=cause, stage=CAUSES[cause][0], message=message, step=step, ranks=list(ranks), tensor=tensor)


def note_of(cause: str, step: int, message: str) -> Finding:
    return replace(fault_of(cause, step, message), severity="note")
