"""Compares one step's gradients, and names the cause of a gap."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from instep.records.results import Finding
from instep.stepcheck import rounding
from instep.stepcheck.rounding import Noise, relative, short
from instep.stepcheck.sides import Array, Side, names_in, norm, whole_model

_EXACT_FIT = 3e-4
_RANK_COUNT, _ACCUMULATION_COUNT = "the rank count", "the accumulation count"
_MATCH_UNTIL_CLIPPED = "The gradients match until they are clipped"


@dataclass
class Gradients:
    """Both sides' gradients at one stage of one step."""

    names: list[str]
    ranks: Array  # [rank, tensor, bucket]
    reference: Array  # [tensor, bucket]
    limits: Array

    @cached_property
    def mean(self) -> Array:
        return np.asarray(self.ranks.mean(axis=0))

    @cached_property
    def gaps(self) -> Array:
        return np.asarray(norm(self.mean - self.reference))

    @cached_property
    def outside(self) -> list[int]:
        return [int(place) for place in np.flatnonzero(self.gaps > self.limits)]

    @cached_property
    def apart(self) -> list[int]:
        return [int(place) for place in np.flatnonzero(rounding.ranks_apart(self.ranks).any(axis=0))]

    def size(self, place: int) -> float:
        return float(norm(self.reference[place]) or norm(self.mean[place]))

    def relative_gaps(self) -> dict[str, float]:
        return {self.names[place]: relative(self.gaps[place], self.size(place)) for place in self.outside}


@dataclass
class StepGradients:
    candidate: Side
    reference: Side
    record: int
    noise: Noise

    def __post_init__(self) -> None:
        self.steps = self.candidate.records[self.record]
        unheld = set(self.steps[0].unheld)
        both = [*self.steps, *self.reference.records[self.record]]
        self.names = [name for name in names_in(both, "gradient") if name not in unheld]
        self.final = self._at("gradient")
        self.clipped = any(step.before_clipping for step in both)
        self.unclipped = self._at("before_clipping") if self.clipped else self.final

    def _at(self, field: str) -> Gradients:
        reference = self.reference.sketches(self.record, field, self.names).mean(axis=0)
        limits = self.noise.widen("gradient", self.names, rounding.gradient_limits(reference))
        return Gradients(self.names, self.candidate.sketches(self.record, field, self.names), reference, limits)

    @property
    def telling(self) -> Gradients:
        """Clipping hides a constant factor, so what came before it counts too, if it was already reduced."""
        before, after = self.unclipped, self.final
        if before.outside:
            return after if before.apart else before
        within_the_norms_rounding = after.gaps <= after.limits + rounding.OF_A_NORM * norm(after.reference)
        return before if within_the_norms_rounding.all() and self.clipped and not before.apart else after

    def between_ranks(self) -> Finding | None:
        final = self.final
        if not final.apart:
            return None
        if self._each_rank_is_a_multiple() or (self.clipped and not self.unclipped.apart):
            return self._clipped("Each rank clips the same gradient by another factor.", final.apart[0], final)
        place = final.apart[0]
        gap = relative(norm(final.ranks[:, place] - final.ranks[0, place]).max(), norm(final.ranks[:, place]).max())
        own = self.unclipped.gaps[final.apart] <= self.unclipped.limits[final.apart]
        message = (
            f"The ranks step with different gradients in {len(final.apart)} of {len(self.names)} tensors.\n"
            f"First: {self.names[place]}, gap {short(gap)}; rounding explains up to {short(rounding.BETWEEN_RANKS)}."
            + (" Each rank holds only its own." if own.all() else "")
        )
        hint = self._why_not_synced(len(final.apart) < len(self.names))
        finding = self._finding("gradients-not-synced", message, hint, place, final)
        finding.observed, finding.limit = gap, rounding.BETWEEN_RANKS
        return finding

    def against_reference(self) -> Finding | None:
        gradients = self.telling
        if not gradients.outside:
            return None
        place = gradients.outside[0]
        if self.clipped and not self.unclipped.outside:
            what = "their own gradients before the reduction" if self.unclipped.apart else "by another norm"
            return self._clipped(f"{_MATCH_UNTIL_CLIPPED}: the ranks clip {what}.", place, gradients)
        if self._clipped_by_hand():
            return self._clipped("Each rank's gradient is shortened by a factor of its own.", place, gradients)
        return self.scale() or self._weighting() or self._unexplained(gradients)

    def scale(self) -> Finding | None:
        gradients = self.unclipped if self.unclipped.outside else self.final
        ours, theirs = gradients.mean[gradients.outside], gradients.reference[gradients.outside]
        if not theirs.any() or not ours.any():
            return None
        factor = float((ours * theirs).sum() / (theirs * theirs).sum())
        meaning = self._meaning_of(factor)
        fits = (norm(ours - factor * theirs) <= gradients.limits[gradients.outside] * max(1.0, abs(factor))).all()
        if not fits or (np.count_nonzero(theirs) < 2 and not meaning):
            return None
        place, count = gradients.outside[0], len(gradients.outside)
        everywhere = (norm(gradients.mean - factor * gradients.reference) <= gradients.limits * max(1, factor)).all()
        which = "Every gradient is" if everywhere else f"In {count} of {len(self.names)} tensors the gradient is"
        message = f"{which} {factor:.3f} times the reference's{meaning}."
        message += "" if everywhere else f"\nFirst: {self.names[place]}."
        hint = (
            "DDP averages the ranks' gradients, so a mean loss needs no further factor, and a summed loss needs the "
            "world size. Divide by the accumulation count once. Gather or reduce within a loss through "
            "torch.distributed.nn, as the plain collectives are outside autograd."
        )
        return self._finding("gradient-scale", message, hint, place, gradients)

    def _meaning_of(self, factor: float) -> str:
        world, count = self.candidate.world / self.reference.world, self.steps[0].backwards
        theirs = self.reference.records[self.record][0].backwards
        for number, name in ((world, _RANK_COUNT), (count, _ACCUMULATION_COUNT), (theirs, _ACCUMULATION_COUNT)):
            if number > 1 and math.isclose(factor, number, rel_tol=1e-3):
                return f": {name}"
            if number > 1 and math.isclose(factor, 1 / number, rel_tol=1e-3):
                return f": one over {name}"
        return ""

    def _weighting(self) -> Finding | None:
        parts, theirs = self.candidate.parts(self.record), self.reference.parts(self.record)
        target = theirs.sum(axis=0) if len(theirs) else whole_model(self.names, self.unclipped.reference)
        weights = _fit(parts, target)
        counts = [step.samples for step in self.steps]
        if weights is not None and _unequal(weights) and norm(parts.sum(axis=0) - target) > _EXACT_FIT * norm(target):
            shares = ", ".join(f"{share:.3f}" for share in (weights / weights.sum())[:8])
            evidence = f"The reference weights the ranks' batches {shares}; the candidate weights them equally."
        elif not len(parts) and len(set(counts)) > 1 and (self.candidate.sharded or self.candidate.facts.no_parts):
            evidence = f"The ranks have {', '.join(map(str, counts))} samples."
        else:
            return None
        message = f"The gradient is a mean of means over unequal numbers of samples or tokens.\n{evidence}"
        hint = (
            "Sum the loss, divide by the count over all ranks and accumulation steps, and multiply by the world size."
        )
        finding = self._finding("unequal-weighting", message, hint, self.telling.outside[0], self.telling)
        full = max(sum(step.samples for step in steps) for steps in self.candidate.records)
        if 0 < sum(counts) < full and self._ends_an_epoch():
            finding.severity = "note"
            finding.message = f"The short last batch is a mean of means over unequal counts.\n{evidence}"
        return finding

    def _ends_an_epoch(self) -> bool:
        if not any(one.training for one in self.candidate.traces[0].passes):
            totals = [sum(step.samples for step in steps) for steps in self.candidate.records]
            return totals.count(max(totals)) >= len(totals) / 2 and len(set(totals)) == 2
        later = [steps[0] for steps in self.candidate.records[self.record :] if steps[0].step > self.steps[0].step]
        return not later or later[0].epoch > self.steps[0].epoch

    def _clipped_by_hand(self) -> bool:
        """The backward passes agree, and what the optimizer got is a sum of the ranks' parts, each shortened."""
        if self.candidate.sharded:
            shards = self.candidate.sketches(self.record, "gradient", self.names, add_shards=False)
            parts = np.array([whole_model(self.names, shard) for shard in shards])
            weights = _fit(parts, whole_model(self.names, self.final.reference))
            return weights is not None and _unequal(weights)
        parts, theirs = self.candidate.parts(self.record), self.reference.parts(self.record).sum(axis=0)
        if not len(parts) or norm(parts.sum(axis=0) - theirs) > _EXACT_FIT * norm(theirs):
            return False
        weights = _fit(parts, whole_model(self.names, self.final.mean))
        return weights is not None and _unequal(weights) and bool(weights.max() <= 1 + 1e-3)

    def _each_rank_is_a_multiple(self) -> bool:
        flat = self.final.ranks.reshape(self.candidate.world, -1)
        if np.count_nonzero(flat[0]) < 4 or not flat.any(axis=1).all():
            return False
        return all(_fit(flat[:1], rank) is not None for rank in flat[1:])

    def _unexplained(self, gradients: Gradients) -> Finding:
        place = gradients.outside[0]
        gap, limit = (relative(value[place], gradients.size(place)) for value in (gradients.gaps, gradients.limits))
        evidence = f"First: {self.names[place]}, gap {short(gap)}; rounding explains up to {short(limit)}."
        ours, theirs = self.candidate.loss(self.record), self.reference.loss(self.record)
        if ours is not None and theirs is not None and not self.same_loss():
            message = (
                f"From the same weights and samples the loss is {ours:.6g}, and the reference's {theirs:.6g}.\n"
                f"The gradient differs in {len(gradients.outside)} of {len(self.names)} tensors. {evidence}"
            )
            hint = (
                "Look for a term that depends on which samples share a rank (negatives, batch statistics), "
                "or a penalty that is counted once per rank."
            )
            finding = self._finding("loss-differs", message, hint, place, gradients)
            finding.stage, finding.tensor = "loss", None
            finding.observed, finding.limit = relative(abs(ours - theirs), abs(theirs)), rounding.OF_A_VALUE
            return finding
        ratio = relative(norm(gradients.mean[place]), norm(gradients.reference[place]))
        message = (
            f"The gradient differs from the reference's in {len(gradients.outside)} of {len(self.names)} tensors.\n"
            f"{evidence} Its norm is {ratio:.3g} times the reference's, and no factor or weighting explains it."
        )
        hint = "Look at what touches that tensor's gradient: hooks, custom backward passes, collectives in the forward."
        return self._finding("gradient-differs", message, hint, place, gradients)

    def same_loss(self) -> bool:
        """A script that sums the ranks' gradients by hand also sums their losses."""
        ours, theirs = self.candidate.loss(self.record), self.reference.loss(self.record)
        if ours is None or theirs is None:
            return False
        factors = (1, self.candidate.world / self.reference.world)
        return any(
            math.isclose(ours * factor, theirs, rel_tol=rounding.OF_A_VALUE / 5, abs_tol=1e-7) for factor in factors
        )

    def _why_not_synced(self, only_some: bool) -> str:
        if not self.candidate.traces[0].header.backend:
            return "The script never joins a process group. Call init_process_group, and wrap the model in DDP."
        if self.candidate.facts.ddp and not self.candidate.facts.ddp_called:
            return (
                "The forward pass never went through the DistributedDataParallel wrapper. "
                "Call model(x), not model.module(x)."
            )
        if only_some:
            return (
                "Those tensors are outside the reduction: they were added or replaced after the model was wrapped, "
                "belong to a module that isn't wrapped, or got their last gradient under no_sync()."
            )
        if self.candidate.facts.ddp:
            return "The step's last forward and backward passes must go through the DDP wrapper, outside no_sync()."
        return "Nothing reduces the gradients. Wrap the model in DistributedDataParallel, or all-reduce them."

    def _clipped(self, message: str, place: int, gradients: Gradients) -> Finding:
        hint = "Clip after the gradients are reduced, by the norm of the whole gradient."
        return self._finding("clipped-per-rank", message, hint, place, gradients)

    def _finding(self, cause: str, message: str, hint: str, place: int, gradients: Gradients) -> Finding:
        return Finding(
            cause=cause,
            stage="gradient",
            step=self.steps[0].step,
            ranks=self.candidate.ranks,
            tensor=self.names[place],
            observed=relative(gradients.gaps[place], gradients.size(place)),
            limit=relative(gradients.limits[place], gradients.size(place)),
            message=message,
            hint=hint,
        )


def is_certain(finding: Finding) -> bool:
    """Whether a second pair of runs could neither overturn it nor name it better."""
    if finding.cause == "gradient-scale":
        return _RANK_COUNT in finding.message or _ACCUMULATION_COUNT in finding.message
    return finding.cause == "clipped-per-rank" and _MATCH_UNTIL_CLIPPED in finding.message


def is_one_ranks_share(finding: Finding) -> bool:
    return finding.cause == "gradient-scale" and f"one over {_RANK_COUNT}" in finding.message


def _fit(parts: Array, target: Array) -> Array | None:
    """The weights with which the parts add up to the target, if they do so exactly and not for lack of dimensions."""
    parts = parts[parts.any(axis=1)]
    if not len(parts) or np.count_nonzero(target) < len(parts) + 2 or not np.isfinite(parts).all():
        return None
    weights = np.linalg.lstsq(parts.T, target, rcond=None)[0]
    return np.asarray(weights) if norm(weights @ parts - target) <= _EXACT_FIT / 10 * norm(target) else None


def _unequal(weights: Array) -> bool:
    return bool(weights.min() > -1e-3 and weights.max() > weights.min() * (1 + 1e-3))
