"""Walks two sides' steps in order, and keeps one finding per root cause."""

import math
from dataclasses import dataclass, field

import numpy as np

from instep.launch.samples import same_data
from instep.records.facts import Applied
from instep.records.results import Finding
from instep.stepcheck import logged, rates, rounding, state
from instep.stepcheck.gradients import StepGradients
from instep.stepcheck.logged import LoggedComparison
from instep.stepcheck.rounding import Noise
from instep.stepcheck.sides import Side, norm

UNEXPLAINED = ("gradient-differs", "loss-differs", "update-differs")  # which rounding might also have caused


@dataclass
class Comparison:
    candidate: Side
    reference: Side
    findings: list[Finding] = field(default_factory=list)
    undecided: list[Finding] = field(default_factory=list)
    logged: LoggedComparison = field(default_factory=LoggedComparison)
    compared: int = 0  # records whose gradients were held against the reference's
    updates_until: int | None = None  # the step from which updates could no longer be compared
    ratios: dict[str, dict[int, float]] = field(default_factory=dict)  # by tensor and step: the gap over its limit
    update_ratios: dict[str, list[float]] = field(default_factory=dict)
    sensitivity: dict[str, float] = field(default_factory=dict)  # by tensor: the least relative error ever in view
    outliers: dict[tuple[str, int], dict[str, float]] = field(default_factory=dict)  # by stage and record
    largest_gap: float = 0.0
    losses_agree: bool = True  # up to the first fault

    def has(self, *causes: str) -> bool:
        return any(finding.cause in causes for finding in [*self.findings, *self.undecided])

    def as_noise(self) -> Noise:
        """For a comparison of the reference with its nudged twin. A rare spike doesn't count; see `_recurs`."""
        ratios = {("gradient", name): list(by_step.values()) for name, by_step in self.ratios.items()}
        ratios |= {("update", name): values for name, values in self.update_ratios.items()}
        typical = {key: float(np.percentile(values, 90)) for key, values in ratios.items()}
        ours, theirs = (logged.values(side.traces[0]) for side in (self.candidate, self.reference))
        unsteady = {
            key[0] for key in ours.keys() & theirs.keys() if not logged.close(ours[key].value, theirs[key].value)
        }
        return Noise(typical, unsteady)


def compare(
    candidate: Side, reference: Side, earlier: Comparison | None = None, noise: Noise | None = None
) -> Comparison:
    """`earlier` is the same comparison under other pins: a gap that no cause explains counts only if it recurs."""
    with np.errstate(invalid="ignore"):  # a buffer may be a mask of minus infinity; `not_finite` judges the rest
        return _Walk(Comparison(candidate, reference), earlier, noise or Noise()).run()


class _Walk:
    def __init__(self, result: Comparison, earlier: Comparison | None, noise: Noise) -> None:
        self.result, self.earlier, self.noise = result, earlier, noise
        self.candidate, self.reference = result.candidate, result.reference
        self.same_weights = True  # false from a fault on after which the sides compute other things
        self._same_world = self.candidate.world == self.reference.world
        self._data = -1, False  # a step, and whether its samples were the same
        self.sizes: dict[str, float] = {}

    def run(self) -> Comparison:
        result, candidate, reference = self.result, self.candidate, self.reference
        rate = rates.finding(candidate, reference)
        self._add(rate)
        self.rates_differ_from = rate.step if rate and rate.cause == "schedule-differs" else None
        for record in range(len(candidate.records)):
            if self._add(state.not_finite(candidate, record)):
                self.same_weights = False
                break
            if record < len(reference.records) and not self._step(record):
                break
        if candidate.world > 1 and candidate.records:
            self._add(state.batchnorm_note(candidate))
        if self.same_weights and reference.traces and candidate.records:
            only = self.earlier.logged.differing if self.earlier else None
            result.logged = logged.compare(candidate, reference, ignored=self.noise.metrics, only=only)
        self._keep_earlier_faults()
        return result

    def _keep_earlier_faults(self) -> None:
        """Other pins may keep a fault from showing again. Only what rounding could have caused is dropped for that."""
        stages = {"gradient" if f.stage == "loss" else f.stage for f in self.result.findings if f.severity == "fault"}
        for finding in self.earlier.findings if self.earlier else []:
            by_evaluation = finding.stage == "lr" and finding.ranks == self.candidate.ranks
            if finding.severity == "fault" and finding.stage not in stages:  # noqa: SIM102
                if finding.cause not in UNEXPLAINED and not by_evaluation:
                    self._add(finding)

    def _step(self, record: int) -> bool:
        candidate, reference = self.candidate, self.reference
        steps = candidate.records[record]
        if broken := state.not_finite(reference, record):
            broken.message = f"In the reference: {broken.message}"
            self._undecided(broken)
            return False
        self.sizes.update(steps[0].size)
        if self._add(state.stale_optimizer(candidate, reference, record)) and not steps[0].gradient:
            self.same_weights = False
        if self.same_weights and (steps[0].start or reference.records[record][0].start):
            self.same_weights = not self._add(state.start(candidate, reference, record, self._idle(record)))
        if self.same_weights and record:
            self.same_weights = not self._add(state.moved(candidate, reference, record))
        gradients = StepGradients(candidate, reference, record, self.noise)
        if not gradients.names:
            return True
        apart = gradients.between_ranks()
        began_apart = any(f.cause == "ranks-start-apart" and f.severity == "fault" for f in self.result.findings)
        if not began_apart or candidate.facts.ddp:
            self._add(apart)
        if self.same_weights:
            self._dropout(record)
            self._gradients(record, gradients, synced=apart is None)
            if self._add(state.buffers(candidate, reference, record)):
                self.same_weights = False
        return True

    def _idle(self, record: int) -> list[str]:
        """Untrained weights that begin apart, unless the step shows that they affect it."""
        if not (gap := state.untrained_apart(self.candidate, record)):
            return []
        gradients = StepGradients(self.candidate, self.reference, record, self.noise)
        if not gradients.names:
            return []
        unexplained = gradients.telling.outside and not (gradients.scale() or gradients.same_loss())
        if unexplained and not self._unmatched_draws() and same_data(gradients.steps, self.reference.records[record]):
            return []
        self._add(state.untrained_note(gap, gradients.steps[0].step))
        return list(gap.each)

    def _gradients(self, record: int, gradients: StepGradients, *, synced: bool) -> None:
        result, step, telling = self.result, gradients.steps[0].step, gradients.telling
        recorded = any(one.fetched or one.inputs for one in gradients.steps)
        if recorded or step != self._data[0]:  # a second optimizer works on the samples of the first
            self._data = step, same_data(gradients.steps, self.reference.records[record])
        # Where no samples could be seen at all, a matching loss or an exact factor vouches for them.
        vouched = not recorded and (gradients.scale() or gradients.same_loss() or self._same_world)
        if telling.outside and not self._data[1] and not vouched:
            self._stop_updates(step)
            self._undecided(_data_differs(gradients, self.reference))
            return
        self._measure(gradients, step)
        if not telling.outside and synced:
            self._update(record, gradients)
            return
        self._stop_updates(step)
        if not synced:
            self._add(gradients.scale())
            return
        result.outliers["gradient", record] = telling.relative_gaps()
        finding = gradients.against_reference()
        named = [f for f in result.findings if f.stage in ("loss", "gradient") and f.severity == "fault"]
        if finding is None or any(f.cause != "gradients-not-synced" or finding.cause in UNEXPLAINED for f in named):
            return  # one root cause can take other shapes at other steps
        if finding.cause not in UNEXPLAINED:
            self._add(finding)
        elif self._recurs("gradient", record):
            if draws := self._unmatched_draws():
                self._undecided(_draws_differ(step, draws[0]))
            elif half := self.candidate.facts.low_precision or self.reference.facts.low_precision:
                self._undecided(_too_coarse(step, half))
            else:
                self._add(finding)

    def _unmatched_draws(self) -> list[str]:
        return [*self.candidate.facts.unmatched_draws, *self.reference.facts.unmatched_draws]

    def _measure(self, gradients: StepGradients, step: int) -> None:
        result, telling = self.result, gradients.telling
        norms = norm(telling.reference)
        if not any(f.severity == "fault" and (f.step or 0) < step for f in result.findings):
            result.losses_agree &= gradients.same_loss()
        result.compared += bool(norms.any() or telling.mean.any())
        each_rank = norm(telling.ranks - telling.reference).max(axis=0)
        for name, gap, limit, size in zip(telling.names, each_rank, telling.limits, norms, strict=True):
            result.ratios.setdefault(name, {})[step] = float(gap / limit)
            if size > limit:
                result.sensitivity[name] = min(result.sensitivity.get(name, math.inf), float(limit / size))
        result.largest_gap = max(result.largest_gap, rounding.relative(norm(each_rank), norm(norms)) * norms.any())

    def _update(self, record: int, gradients: StepGradients) -> None:
        step = gradients.steps[0].step
        if self.rates_differ_from is not None and step >= self.rates_differ_from:
            self._stop_updates(self.rates_differ_from)
        if self.result.updates_until is not None or self.candidate.facts.low_precision:
            return
        names = gradients.names
        ours, expected, limits = state.update_gap(
            self.candidate, self.reference, record, gradients.final, self.sizes, self.noise
        )
        for name, ratio in zip(names, norm(ours - expected).max(axis=0) / limits, strict=True):
            self.result.update_ratios.setdefault(name, []).append(float(ratio))
        if gap := state.first_gap(names, ours, expected, limits):
            self.result.outliers["update", record] = gap.each
            finding = state.update_finding(self.candidate, self.reference, record, ours, names, gap)
            # Not every optimizer's update is proportional to its rate.
            if finding.cause == "not-updated" or (self._recurs("update", record) and not self.result.has("lr-scaled")):
                self._add(finding)

    def _dropout(self, record: int) -> None:
        """The check turns dropout off, so it compares what was asked for."""
        expected = self.reference.records[record][0].dropout
        steps = self.candidate.records[record]
        ranks = [rank for rank, step in zip(self.candidate.ranks, steps, strict=True) if step.dropout != expected]
        rates_seen = {tuple(step.dropout) for step in steps}
        # Rates are read from modules, so a side that calls the function has dropout and no rate.
        functional = all(Applied.NO_DROPOUT in side.facts.controls for side in (self.candidate, self.reference))
        unknown = functional and len(rates_seen) == 1 and not (expected and steps[0].dropout)
        if ranks and not unknown and all(step.inputs for step in steps):
            rates = steps[self.candidate.ranks.index(ranks[0])].dropout
            message = f"Rank {ranks[0]} trains with dropout {rates or 'off'}, the reference with {expected or 'none'}."
            hint = "After an evaluation, call model.train() on every rank that called model.eval()."
            step = steps[0].step
            self._add(Finding(cause="loss-differs", stage="loss", step=step, ranks=ranks, message=message, hint=hint))

    def _recurs(self, stage: str, record: int) -> bool:
        """Rounding at a kink strikes at random steps; a fault strikes the same tensors at the same step again."""
        if self.earlier is None:
            return True
        until = self.earlier.updates_until
        if stage == "update" and until is not None and until <= self.candidate.records[record][0].step:
            return True  # the earlier run could not look
        before, now = self.earlier.outliers.get((stage, record), {}), self.result.outliers[stage, record]
        return any(name in before and 0.1 < gap / before[name] < 10 for name, gap in now.items())

    def _stop_updates(self, step: int) -> None:
        """A different gradient stays in the optimizer's state."""
        if self.result.updates_until is None:
            self.result.updates_until = step

    def _add(self, finding: Finding | None) -> bool:
        findings = self.result.findings
        if finding and not any(
            f.cause == finding.cause and f.severity in ("fault", finding.severity) for f in findings
        ):
            findings[:] = [*(other for other in findings if other.cause != finding.cause), finding]
        return finding is not None

    def _undecided(self, finding: Finding) -> None:
        finding.severity = "note"
        if not any(other.cause == finding.cause for other in self.result.undecided):
            self.result.undecided.append(finding)


def _data_differs(gradients: StepGradients, reference: Side) -> Finding:
    counts = [sum(step.samples for step in steps) for steps in (gradients.steps, reference.records[gradients.record])]
    what = f"it had {counts[1]} samples where the ranks had {counts[0]}" if counts[0] != counts[1] else "it read others"
    return Finding(
        cause="data-differs",
        stage="data",
        step=gradients.steps[0].step,
        ranks=gradients.candidate.ranks,
        message=f"The reference could not be given the candidate's samples: {what}.",
        hint="Give the reference arguments with which it reads the ranks' samples in each step (--reference-args), "
        "cut each rank's batch from one global batch, or read the data through a DataLoader.",
    )


def _draws_differ(step: int, call: str) -> Finding:
    return Finding(
        cause="data-differs",
        stage="data",
        step=step,
        message=f"The gradients differ, but the sides could not be given the same random numbers in {call}.",
        hint="Turn that randomness off for the check, or draw it per sample with torch.rand or torch.randn.",
    )


def _too_coarse(step: int, dtype: str) -> Finding:
    return Finding(
        cause="gradient-differs",
        stage="gradient",
        step=step,
        message=f"The gradients differ, but the weights are {dtype}, whose rounding can explain that.",
        hint="Run the check with the script's option for float32 weights.",
    )
