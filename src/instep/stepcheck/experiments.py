"""The step check: a short pinned pair of trainings, and further ones only where the first leaves a doubt."""

import contextlib
import shutil
from collections.abc import Collection
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from instep.launch.matching import Matching
from instep.launch.pairs import as_reference, follow
from instep.launch.training import Runner, broken, count_ranks
from instep.records.plan import Plan
from instep.records.results import CheckResult, Finding, Verdict
from instep.records.setups import Setup, Training
from instep.records.trace import RankTrace
from instep.stepcheck import data_rules, gradients, logged, state, verdict
from instep.stepcheck.comparison import UNEXPLAINED, Comparison, compare
from instep.stepcheck.sides import Side

DEFAULT_STEPS = 40
_BEYOND_DOUBT = ("gradients-not-synced", "ranks-start-apart", "not-finite")


class _Ended(Exception):
    """The check can go no further."""

    def __init__(self, result: CheckResult) -> None:
        self.result = result


def check_steps(
    runner: Runner,
    candidate: Setup,
    reference: Setup,
    *,
    steps: int | None = None,
    strict: bool = False,
    allow: Collection[str] = (),
) -> CheckResult:
    run = _Run(runner, candidate, reference, Plan.step_check(steps or DEFAULT_STEPS))
    try:
        comparison, data_findings = run.investigate()
        result = verdict.conclude(run.title, comparison, data_findings, strict=strict, allow=allow)
    except _Ended as ended:
        result = ended.result
    finally:
        for training in run.trainings:
            shutil.rmtree(training.files.work, ignore_errors=True)
            shutil.rmtree(training.files.written, ignore_errors=True)  # checkpoints of junk
            shutil.rmtree(training.files.objects, ignore_errors=True)
    result.details.append(f"Ran on {runner.allocation.devices.describe()}.")
    return result


def record_steps(runner: Runner, setup: Setup, steps: int | None = None) -> Training:
    """A pinned run whose trace can be stored. No later run can confirm it, so its kinks are smoothed at once."""
    run = _Run(runner, setup, setup, Plan.step_check(steps or DEFAULT_STEPS).confirming())
    return run.train_candidate()


def check_steps_against(
    runner: Runner, setup: Setup, accepted: list[RankTrace], *, strict: bool = False, allow: Collection[str] = ()
) -> CheckResult:
    """Tonight's run against a trace from `record_steps`."""
    tonight = record_steps(runner, setup, accepted[0].facts.budget)
    if missing := _missing_patches(tonight):
        return missing
    if not tonight.ok:
        return broken("steps", "candidate", tonight)
    comparison = compare(Side(tonight.traces), Side(accepted))
    if comparison.has(*UNEXPLAINED) or comparison.logged.may_be_timings:
        plan = Plan.load(str(tonight.files.plan)).nudged()
        if (twin := runner.train("steps-nudged", setup, plan)).ok:
            noise = compare(Side(twin.traces), Side(tonight.traces)).as_noise()
            comparison = compare(Side(tonight.traces), Side(accepted), noise=noise)
    title = f"{setup.title}: {count_ranks(len(tonight.traces))} against the accepted trace"
    return verdict.conclude(title, comparison, _data_findings(tonight, None), strict=strict, allow=allow)


@dataclass
class _Run:
    runner: Runner
    candidate: Setup
    reference: Setup
    plan: Plan
    matching: Matching = field(default_factory=Matching)
    trainings: list[Training] = field(default_factory=list)
    title: str = ""

    def investigate(self) -> tuple[Comparison, list[Finding]]:
        candidate, reference = self._pair()
        data_findings = _data_findings(candidate, reference)
        comparison = _compare(candidate, reference)
        if comparison.has("start-differs") and (reason := self._harmless_start(comparison.candidate)):
            redrawn = state.differing_weights(comparison.candidate, comparison.reference)
            if redrawn:
                self.plan = replace(self.plan, controls=replace(self.plan.controls, redrawn_weights=redrawn))
                comparison = _compare(*self._pair())
                data_findings.append(state.redrawn_note(redrawn, reason))
        before = self.plan
        if comparison.has("data-differs") and self._can_export(candidate):
            self.plan = replace(self.plan, observed=replace(self.plan.observed, sample_copies=True))
        if comparison.logged.skipped and comparison.logged.shortened:
            whole = tuple(sorted(comparison.logged.shortened))
            self.plan = replace(self.plan, controls=replace(self.plan.controls, whole_loaders=whole))
        if self.plan != before:
            comparison = _compare(*self._pair())
        comparison = self._confirm(comparison) if _is_in_doubt(comparison) else comparison
        self._confirm_schedule(comparison)
        return comparison, data_findings

    def _confirm_schedule(self, comparison: Comparison) -> None:
        """A schedule may be sized by the epoch, so a difference within a short epoch must hold in a whole one."""
        finding = next((f for f in comparison.findings if f.cause == "schedule-differs" and f.limit is not None), None)
        epochs = [one for one in comparison.candidate.traces[0].passes if one.training]
        shortened = sorted({one.loader for one in epochs if one.dropped})
        if finding and shortened and finding.step not in [one.first_step for one in epochs[1:]]:
            controls = replace(self.plan.controls, whole_loaders=(*self.plan.controls.whole_loaders, *shortened))
            self.plan = replace(self.plan, controls=controls).confirming(False)
            whole = [f for f in _compare(*self._pair()).findings if f.stage == "lr"]
            comparison.findings = [*(f for f in comparison.findings if f is not finding), *whole]

    def _harmless_start(self, candidate: Side) -> str | None:
        """Why no reference could be expected to start from the candidate's weights."""
        if candidate.facts.initialised_in_shards:
            return "are initialised shard by shard, so their values depend on the rank count"
        again = self.runner.train("steps-candidate", self.candidate, replace(self.plan, steps=1))
        self.trainings.append(again)
        if again.ok and Side(again.traces).records and state.differing_weights(candidate, Side(again.traces)):
            return "start from other values in every run, as the script takes its seed from the clock or the system"
        return None

    def _confirm(self, earlier: Comparison) -> Comparison:
        self.plan = replace(self.plan, controls=replace(self.plan.controls, pin_seed=1)).confirming()
        self.matching = replace(self.matching, merge_evaluation=True)
        candidate, reference = self._pair()
        comparison = _compare(candidate, reference, earlier)
        if comparison.has(*UNEXPLAINED) or comparison.logged.may_be_timings:
            twin = self._follow("steps-nudged", candidate, self.plan.nudged(), self.matching)
            noise = _compare(twin, reference).as_noise()
            comparison = compare(comparison.candidate, comparison.reference, earlier, noise)
        if comparison.logged.may_be_one_shard:
            matching = replace(self.matching, evaluate_rank=0, merge_evaluation=False)
            shard = logged.values(self._follow("steps-one-shard", candidate, self.plan, matching).traces[0])
            ours = logged.values(candidate.traces[0])
            for finding in comparison.logged.findings:
                keys = [key for key in ours if key[0] == finding.metric and key in shard]
                if (
                    finding.severity == "fault"
                    and keys
                    and all(logged.close(ours[k].value, shard[k].value) for k in keys)
                ):
                    logged.as_one_shard(finding)
        return comparison

    def train_candidate(self) -> Training:
        """Trains it, and again if its accumulation count turns out not to fit the shortened epochs."""
        for _ in range(4):
            training = self.runner.train("steps-candidate", self.candidate, self.plan)
            self.trainings.append(training)
            count = _better_accumulation(training, self.plan.controls.accumulation) if training.ok else None
            if count is None:
                break
            self.plan = replace(self.plan, controls=replace(self.plan.controls, accumulation=count))
        return training

    def _pair(self) -> tuple[Training, Training]:
        with contextlib.ExitStack() as started:
            plan, waiting = self.plan, None
            if self.runner.allocation.devices.kind == "cpu":
                # It imports its framework meanwhile. On GPUs it would take memory that the candidate needs.
                following = as_reference(plan, self.matching)
                waiting = started.enter_context(self.runner.start("steps-reference", self.reference, following))
            candidate = self.train_candidate()
            self._require_comparable(candidate)
            reference, self.matching = follow(
                self.runner, "steps-reference", self.reference, candidate, plan, self.matching, waiting
            )
        self.trainings.append(reference)
        if missing := _missing_patches(reference):
            raise _Ended(missing)
        if not reference.ok:
            raise _Ended(broken("steps", "reference", reference))
        self._name(candidate, reference)
        return candidate, reference

    def _follow(self, name: str, candidate: Training, plan: Plan, matching: Matching) -> Training:
        training, _ = follow(self.runner, name, self.reference, candidate, plan, matching)
        self.trainings.append(training)
        if not training.ok or not training.traces:
            raise _Ended(broken("steps", "reference", training))
        return training

    def _require_comparable(self, candidate: Training) -> None:
        side = Side(candidate.traces)
        self.title = f"{self.candidate.title}: {count_ranks(side.world or self.candidate.ranks)}"
        if unsupported := side.facts.unsupported:
            message = f"The step check can't vouch for {unsupported[0]}."
            self._inconclusive("unsupported", message, "A suite's parity, accuracy and speed checks still work on it.")
        if missing := _missing_patches(candidate):
            raise _Ended(missing)
        if not candidate.ok:
            raise _Ended(broken("steps", "candidate", candidate))
        if not side.traces:
            message = "No PyTorch or Keras training was seen, so nothing was compared."
            hint = "Python must see PYTHONPATH and INSTEP_PLAN: -I, -E, -S, containers and ssh all shut the probe out."
            self._inconclusive("nothing-learned", message, hint)
        if len({len(trace.steps) for trace in side.traces}) > 1:
            made = ", ".join(f"rank {trace.header.rank} made {len(trace.steps)}" for trace in side.traces)
            candidate.status, candidate.message = "diverged", f"The ranks made different numbers of steps: {made}."
            raise _Ended(broken("steps", "candidate", candidate))
        if side.world < side.traces[0].header.world or (side.world == 1 < self.candidate.ranks):
            message = f"Only {side.world} of {max(self.candidate.ranks, side.traces[0].header.world)} ranks trained."
            hint = "A command must start its own ranks, as `torchrun --nproc-per-node {ranks} train.py` does."
            if side.traces[0].header.framework != "torch":
                hint = "Build and compile the model within the scope of a distribution strategy."
            self._inconclusive("nothing-learned", message, hint)

    def _inconclusive(self, cause: str, message: str, hint: str) -> None:
        note = Finding(cause=cause, stage="control", severity="note", message=message, hint=hint)
        raise _Ended(CheckResult(check="steps", verdict=Verdict.INCONCLUSIVE, summary=self.title, findings=[note]))

    def _name(self, candidate: Training, reference: Training) -> None:
        other = f"{self.reference.title} on " * (self.reference.title != self.candidate.title)
        ranks = [count_ranks(len(training.traces) or training.setup.ranks) for training in (candidate, reference)]
        self.title = f"{self.candidate.title}: {ranks[0]} against {other}{ranks[1]}"

    def _can_export(self, candidate: Training) -> bool:
        """Copying the samples would hide a change in how another script prepares the same data set."""
        passes = [next((one for one in trace.passes if one.training), None) for trace in candidate.traces]
        one_dataset = len({one and one.dataset_mark for one in passes}) == 1 and passes[0] and passes[0].dataset_mark
        return any(passes) and not (one_dataset and self.reference.title != self.candidate.title)


def _missing_patches(training: Training) -> CheckResult | None:
    """A probe that saw less than it must can neither pass a training nor blame it."""
    if not (missing := Side(training.traces).facts.missing_patches):
        return None
    message = f"The step check can't watch {', '.join(missing)}, which the installed version lacks."
    hint = "Upgrade instep, or train with an earlier version of that library."
    note = Finding(cause="unsupported", stage="control", severity="note", message=message, hint=hint)
    return CheckResult(check="steps", verdict=Verdict.INCONCLUSIVE, summary=training.setup.title, findings=[note])


def _compare(candidate: Training, reference: Training, earlier: Comparison | None = None) -> Comparison:
    return compare(Side(candidate.traces), Side(reference.traces), earlier)


def _is_in_doubt(comparison: Comparison) -> bool:
    """Whether a second pair of runs could overturn a finding, or name its cause."""
    named = [finding for finding in comparison.findings if finding.severity == "fault"]
    settled = any(finding.cause in _BEYOND_DOUBT or gradients.is_certain(finding) for finding in named)
    return bool(comparison.logged.differing) or (bool(comparison.outliers) and not settled)


def _better_accumulation(training: Training, assumed: int) -> int | None:
    if not training.traces:
        return None
    trace = training.traces[0]
    shortened = next((one for one in trace.passes if one.training and one.dropped and one.fingerprints), None)
    if shortened is None:
        return None
    if not trace.steps:
        return assumed * 8
    count = max(1, round(len(trace.steps[0].fetched) / len(shortened.fingerprints[0])))
    if count >= (shortened.length or 0):  # the epoch ended before the accumulation did
        return assumed * 8
    return count if shortened.dropped % count else None


def _data_findings(candidate: Training, reference: Training | None) -> list[Finding]:
    def orders(kind: str, rank: int, number: int) -> NDArray[np.int64] | None:
        path = candidate.files.data(kind, rank, number)
        return np.fromfile(path, dtype=np.int64) if path.exists() else None

    return data_rules.findings(Side(candidate.traces), Side(reference.traces) if reference else None, orders)
