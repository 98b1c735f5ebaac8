"""Compares what a step starts from and leaves behind: initial weights, updates and buffers."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from instep.records.results import Finding, Stage
from instep.stepcheck import rounding
from instep.stepcheck.gradients import Gradients
from instep.stepcheck.rounding import Noise, relative, short
from instep.stepcheck.sides import Array, Side, names_in, norm

_STAGES: dict[str, Stage] = {"start": "init", "gradient": "gradient", "update": "update", "buffer": "buffer"}


@dataclass
class Gap:
    """The first of several tensors that are outside their limits."""

    tensor: str
    observed: float
    limit: float
    count: int
    total: int
    ranks: list[int]
    each: dict[str, float]

    def finding(self, cause: str, stage: Stage, step: int, what: str, hint: str) -> Finding:
        message = (
            f"{what} in {self.count} of {self.total} tensors.\n"
            f"First: {self.tensor}, gap {short(self.observed)}; rounding explains up to {short(self.limit)}."
        )
        evidence = {"tensor": self.tensor, "observed": self.observed, "limit": self.limit, "ranks": self.ranks}
        return Finding(cause=cause, stage=stage, step=step, message=message, hint=hint, **evidence)  # type: ignore[arg-type]


def first_gap(names: list[str], ours: Array, theirs: Array, limits: Array) -> Gap | None:
    gaps = norm(ours - theirs)
    outside = gaps > limits
    places = np.flatnonzero(outside.any(axis=0))
    if not len(places):
        return None
    sizes = np.maximum(norm(theirs), norm(ours).max(axis=0) * (norm(theirs) == 0))
    each = {names[place]: relative(gaps[:, place].max(), sizes[place]) for place in places}
    place, ranks = places[0], [int(rank) for rank in np.flatnonzero(outside.any(axis=1))]
    return Gap(
        names[place], each[names[place]], relative(limits[place], sizes[place]), len(places), len(names), ranks, each
    )


def not_finite(side: Side, record: int) -> Finding | None:
    steps = side.records[record]
    by_design = {name for name in names_in(steps, "buffer") if name in _non_finite_from_the_start(side)}
    bad = [rank for rank, step in zip(side.ranks, steps, strict=True) if not math.isfinite(step.loss or 0.0)]
    hint = "Look for a division by a count that can be zero on one rank, or a logarithm of zero."
    if bad:
        message = f"The loss is {steps[side.ranks.index(bad[0])].loss} on rank {bad[0]}."
        return Finding(cause="not-finite", stage="loss", step=steps[0].step, ranks=bad, message=message, hint=hint)
    for field in ("gradient", "update", "buffer"):
        names = [name for name in names_in(steps, field) if name not in by_design]
        finite = np.isfinite(side.sketches(record, field, names, add_shards=False).sum(axis=2))
        if not finite.all():
            tensor = names[int(np.flatnonzero(~finite.all(axis=0))[0])]
            ranks = [int(rank) for rank in np.flatnonzero(~finite.all(axis=1))]
            what = tensor if field == "buffer" else f"The {field} of {tensor}"
            message = f"{what} holds NaN or infinity on rank {ranks[0]}."
            return Finding(
                cause="not-finite",
                stage=_STAGES[field],
                step=steps[0].step,
                ranks=ranks,
                tensor=tensor,
                message=message,
                hint=hint,
            )
    return None


def _non_finite_from_the_start(side: Side) -> set[str]:
    """Such as an attention mask of minus infinity."""
    names = [name for name in side.records[0][0].start if name in side.records[0][0].buffer]
    finite = np.isfinite(side.sketches(0, "start", names).sum(axis=(0, 2)))
    return {name for name, is_finite in zip(names, finite, strict=True) if not is_finite}


def _started(side: Side, record: int) -> list[str]:
    steps = side.records[record]
    return [name for name in steps[0].start if all(name in other.start for other in steps)]


def _apart(side: Side, record: int, names: list[str]) -> Gap | None:
    ours = side.sketches(record, "start", names)
    return first_gap(names, ours, ours[0], rounding.BETWEEN_RANKS * norm(ours[0]))


def untrained_apart(candidate: Side, record: int) -> Gap | None:
    """Weights that begin apart, if none of them is ever trained, like an average copied before DDP's broadcast."""
    if not (gap := _apart(candidate, record, _started(candidate, record))):
        return None
    active = {name for steps in candidate.records for step in steps for name in (*step.gradient, *step.buffer)}
    return gap if active.isdisjoint(gap.each) else None


def untrained_note(gap: Gap, step: int) -> Finding:
    what = "The ranks begin with different weights, which are never trained,"
    hint = "If they are a moving average that keeps some of its start, copy the model after DDP has wrapped it."
    finding = gap.finding("ranks-start-apart", "init", step, what, hint)
    finding.severity = "note"
    return finding


def start(candidate: Side, reference: Side, record: int, ignored: Collection[str] = ()) -> Finding | None:
    steps = candidate.records[record]
    names, step = [name for name in _started(candidate, record) if name not in ignored], steps[0].step
    if gap := _apart(candidate, record, names):
        hint = (
            "Build the model from one seed on every rank, or broadcast rank 0's tensors after the last change. "
            "A forward pass that changes weights, as Embedding's max_norm does, parts them too."
        )
        return gap.finding("ranks-start-apart", "init", step, "The ranks begin with different values", hint)
    theirs = reference.records[record][0]
    for name in dict.fromkeys([*steps[0].gradient, *theirs.gradient]):
        here, there = candidate.shapes.get(name), reference.shapes.get(name)
        if here != there:
            shapes = [f"shape {shape}" if shape is not None else "no such tensor" for shape in (here, there)]
            message = f"The models differ at {name}: the candidate has {shapes[0]}, the reference {shapes[1]}."
            hint = "Both sides must build the same model. Tensors are paired by name, or else by order and shape."
            return Finding(cause="start-differs", stage="init", step=step, tensor=name, message=message, hint=hint)
    names = [name for name in names if name in theirs.start and theirs.shapes[name] == steps[0].shapes[name]]
    expected = reference.sketches(record, "start", names)[0]
    if gap := first_gap(
        names, candidate.sketches(record, "start", names), expected, rounding.OF_A_VALUE * norm(expected)
    ):
        hint = "Something that builds or loads those tensors depends on the number of ranks, or isn't seeded."
        return gap.finding("start-differs", "init", step, "The ranks begin with other values than the reference", hint)
    return None


def differing_weights(candidate: Side, reference: Side) -> dict[str, float]:
    """The weights whose initial values differ from the reference's, with their RMS."""
    step = candidate.records[0][0]
    names = [name for name in step.start if name not in step.buffer and reference.shapes.get(name) == step.shapes[name]]
    expected = reference.sketches(0, "start", names)[0]
    gap = first_gap(names, candidate.sketches(0, "start", names), expected, rounding.OF_A_VALUE * norm(expected))
    sizes = {
        name: float(norm(sketch)) / math.prod(step.shapes[name]) ** 0.5
        for name, sketch in zip(names, expected, strict=True)
    }
    return {name: sizes[name] for name in gap.each} if gap else {}


def redrawn_note(names: dict[str, float], reason: str) -> Finding:
    return Finding(
        cause="start-differs",
        stage="init",
        severity="note",
        step=0,
        tensor=next(iter(names)),
        message=f"{len(names)} tensors {reason}.",
        hint="Both sides started them from the same noise. For repeatable runs, use a checkpoint or a fixed seed.",
    )


def stale_optimizer(candidate: Side, reference: Side, record: int) -> Finding | None:
    for rank, step in zip(candidate.ranks, candidate.records[record], strict=True):
        trained = reference.records[record][0].update if record < len(reference.records) else {}
        names = step.unheld if step.stale else [name for name in step.unheld if name in trained]
        if names:
            return Finding(
                cause="not-updated",
                stage="update",
                step=step.step,
                ranks=[r for r, other in enumerate(candidate.records[record]) if names[0] in other.unheld] or [rank],
                tensor=names[0],
                message=f"{len(names)} tensors get a gradient, but no optimizer holds them.\nFirst: {names[0]}.",
                hint="Build the optimizer last: after the model is moved, wrapped, sharded or has a layer replaced.",
            )
    return None


def _update_limits(gradients: Gradients, expected: Array, sizes: dict[str, float]) -> Array:
    slopes = norm(gradients.reference)
    # An update can't be more exact than its gradient, of which Adam keeps only the direction.
    inherited = 30 * np.maximum(gradients.gaps, gradients.limits - rounding.OF_ITSELF * slopes) / (slopes + 1e-30)
    weights = np.array([sizes.get(name, 1.0) for name in gradients.names])
    return np.asarray((rounding.OF_THE_UPDATE + inherited) * norm(expected) + rounding.ULPS * weights * slopes + 1e-30)


def update_gap(
    candidate: Side, reference: Side, record: int, gradients: Gradients, sizes: dict[str, float], noise: Noise
) -> tuple[Array, Array, Array]:
    """The candidate's updates, the reference's at the candidate's learning rate, and the limits."""
    rates = [max(side.records[record][0].lr, default=0.0) for side in (candidate, reference)]
    factor = rates[0] / rates[1] if rates[1] else 1.0
    expected = reference.sketches(record, "update", gradients.names).mean(axis=0) * factor
    limits = _update_limits(gradients, expected, {name: size * max(1, factor) for name, size in sizes.items()})
    return (
        candidate.sketches(record, "update", gradients.names),
        expected,
        noise.widen("update", gradients.names, limits),
    )


def update_finding(candidate: Side, reference: Side, record: int, ours: Array, names: list[str], gap: Gap) -> Finding:
    step, theirs = candidate.records[record][gap.ranks[0]], reference.records[record][0]
    if not ours[gap.ranks[0], names.index(gap.tensor)].any():
        hint = "The optimizer skips them, or something restores their old values. Check what it holds, and its rates."
        return gap.finding("not-updated", "update", step.step, "The optimizer changes nothing", hint)
    changed = [
        f"{name} is {values[0]:g}, and {theirs.settings[name][0]:g} in the reference"
        for name, values in step.settings.items()
        if name != "initial_lr" and theirs.settings.get(name, values) != values
    ]
    hint = "Compare the optimizer's settings and state between the sides, and look for changes inside its step."
    if changed or step.optimizer != theirs.optimizer:
        hint = f"The optimizers differ: {'; '.join(changed) or f'{step.optimizer} against {theirs.optimizer}'}."
    return gap.finding("update-differs", "update", step.step, "From the same gradient the update differs", hint)


def moved(candidate: Side, reference: Side, record: int) -> Finding | None:
    """Weights that the script changed between two steps, on some rank or side only."""
    steps = candidate.records[record]
    names = names_in([*steps, *reference.records[record]], "moved")
    expected = reference.sketches(record, "moved", names)[0]
    ours = candidate.sketches(record, "moved", names)
    if not (gap := first_gap(names, ours, expected, rounding.OF_A_VALUE * norm(expected))):
        return None
    return Finding(
        cause="update-differs",
        stage="update",
        step=candidate.records[record - 1][0].step,
        ranks=gap.ranks,
        tensor=gap.tensor,
        message=f"After the optimizer's step, the script changes {gap.tensor} otherwise than the reference does.",
        hint="Whatever clamps, renormalises or reloads the weights must do the same on every rank.",
    )


def buffers(candidate: Side, reference: Side, record: int) -> Finding | None:
    steps, theirs = candidate.records[record], reference.records[record][0]
    per_rank = set(_statistics_per_rank(candidate)) if max(candidate.world, reference.world) > 1 else set()
    names = [
        name
        for name in steps[0].buffer
        if name in theirs.buffer and name not in per_rank and candidate.shapes.get(name) == reference.shapes.get(name)
    ]
    expected = reference.sketches(record, "buffer", names)[0]
    limits = rounding.OF_A_VALUE * norm(expected) + 1e-6
    if gap := first_gap(names, candidate.sketches(record, "buffer", names), expected, limits):
        hint = "Running state that is computed from a batch must be reduced across the ranks, or DDP keeps rank 0's."
        return gap.finding("buffer-differs", "buffer", steps[0].step, "The buffers differ from the reference's", hint)
    return None


def _statistics_per_rank(side: Side) -> list[str]:
    return list(side.facts.batchnorm_buffers if side.facts.batchnorm else side.facts.instancenorm_buffers)


def batchnorm_note(candidate: Side) -> Finding | None:
    if candidate.facts.batchnorm:
        message = "BatchNorm takes its statistics over each rank's own samples, so results depend on the rank count."
        hint = "That is often meant. Synchronized BatchNorm takes them over the global batch."
    elif candidate.facts.instancenorm:
        message = "InstanceNorm's running statistics are each rank's own, so evaluations depend on the rank count."
        hint = "That is often meant. With track_running_stats=False it keeps none."
    else:
        return None
    return Finding(
        cause="batchnorm-per-rank",
        stage="buffer",
        severity="note",
        step=0,
        ranks=candidate.ranks,
        tensor=next(iter(_statistics_per_rank(candidate)), None),
        message=message,
        hint=hint,
    )
