"""One case of a suite, from its devices to its verdicts. Prefect is no part of it: the flow passes in `perform`."""

import shutil
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, Protocol, TypeVar

from instep.cases import outputs, provenance
from instep.cases.outcomes import Outcome
from instep.cases.steps import check_steps_with_baseline
from instep.cases.verdicts import apply_expected_failure, explain_parity
from instep.errors import InputError, MachineError
from instep.gates import full_runs
from instep.gates.restarts import check_reload, check_resume
from instep.launch import preflight
from instep.launch.engines.base import Engine
from instep.launch.engines.local import LocalEngine
from instep.launch.training import Runner, Running, check_startable
from instep.records.plan import Plan
from instep.records.results import CheckResult, Verdict
from instep.records.secrets import Concealer
from instep.records.setups import Setup
from instep.records.store import CaseFolder
from instep.suite.cases import Case

T = TypeVar("T")
Phase = Literal["provision", "preflight", "train", "collect", "check"]

# The pause before each further attempt, after a fault of the machine that may pass.
RETRY_SECONDS = (2.0, 20.0)


class Perform(Protocol):
    def __call__(self, phase: Phase, label: str, work: Callable[[], T]) -> T: ...


def directly(phase: Phase, label: str, work: Callable[[], T]) -> T:
    return work()


@dataclass(frozen=True, kw_only=True)
class Site:
    """Where a case runs, and who watches it."""

    engine: Engine = field(default_factory=LocalEngine)
    cpu: bool = False
    require_gpus: bool = False
    progress: Callable[[str], None] = lambda _: None
    cancelled: Callable[[], bool] = lambda: False
    perform: Perform = directly
    proofs: dict[object, list[str]] | None = None  # what preflights have proved so far. None: make none


@dataclass
class Trial:
    """One attempt at a case, on devices that it holds. This is what a check gets."""

    case: Case
    runner: Runner
    perform: Perform
    _collected: full_runs.Collected | Exception | None = None

    @property
    def collected(self) -> full_runs.Collected:
        """The full runs and their histories. The first check that asks trains them, and all share them."""
        if self._collected is None:
            case, train = self.case, partial(self.perform, "train")
            try:
                runs = full_runs.train_full(self.runner, case.candidate, case.reference, case.full, train)
                self._collected = self.perform(
                    "collect", "histories", lambda: full_runs.collect(runs, self.runner.folder)
                )
            except Exception as error:
                self._collected = error
        if isinstance(self._collected, Exception):
            raise self._collected
        return self._collected


def _steps(trial: Trial) -> Callable[[], CheckResult]:
    case, options = trial.case, trial.case.checks.steps
    assert options
    candidate, *others = (replace(side, args=(*side.args, *options.args)) for side in case.sides)
    limits: dict[str, Any] = {"steps": options.steps, "strict": options.strict, "allow": case.allow}
    reference = others[0] if others else None
    return partial(check_steps_with_baseline, trial.runner, candidate, reference, case.full, **limits)


def _resume(trial: Trial) -> Callable[[], CheckResult]:
    options = trial.case.checks.resume
    assert options
    return partial(check_resume, trial.runner, trial.case.candidate, args=options.args, after=options.after)


def _from_histories(name: str, trial: Trial) -> Callable[[], CheckResult]:
    return partial(full_runs.judge, trial.collected, name)


def _from_outputs(name: str, trial: Trial) -> Callable[[], CheckResult]:
    return partial(outputs.judge, trial.collected, trial.case.checks, name)


# By the name of its field in `suite.models.Checks`: what readies each check and returns the call that judges it.
_CHECKS: dict[str, Callable[[Trial], Callable[[], CheckResult]]] = {
    "steps": _steps,
    "parity": partial(_from_histories, "parity"),
    "accuracy": partial(_from_histories, "accuracy"),
    "speed": partial(_from_histories, "speed"),
    "resume": _resume,
    "reload": lambda trial: partial(check_reload, trial.runner, trial.case.candidate),
    "files": partial(_from_outputs, "files"),
    "output": partial(_from_outputs, "output"),
    "all_ranks": partial(_from_outputs, "all_ranks"),
}


def check_ready(case: Case) -> None:
    """Refuses a case whose script, interpreter or baseline can't be used."""
    try:
        for side in case.sides:
            check_startable(side)
        full_runs.check_baseline_readable(case.full)
    except InputError as error:
        raise InputError(f"Case {case.name}: {error}") from None


def run_case(case: Case, folder: CaseFolder, site: Site | None = None) -> Outcome:
    """Gives each of the case's checks a verdict. Only cancelling raises."""
    site = _concealing(site or Site(), case.concealer)
    outcome = Outcome(case=case.name, about=provenance.of_case(case))
    for pause in (*RETRY_SECONDS, None):
        try:
            _attempt(case, folder, site, outcome)
            break
        except Exception as error:  # the suite's other cases can still run
            if site.cancelled():
                raise
            if pause is None or not getattr(error, "passing", False):
                outcome.checks += [_broke(name, error) for name in _unjudged(case, outcome)]
                break
            outcome.remarks.append(f"Tried again after a fault of the machine: {error}")
            site.progress(f"{error} Trying again in {pause:g} s.")
            _pause(pause, site.cancelled)
    for check in outcome.checks:
        check.case = case.name
    explain_parity(outcome.checks)
    apply_expected_failure(outcome.checks, case.expect_failure)
    return outcome


def _concealing(site: Site, concealer: Concealer) -> Site:
    """Checks quote what a script printed or wrote, so their results and errors are concealed as they come out."""

    def perform(phase: Phase, label: str, work: Callable[[], T]) -> T:
        def concealed() -> T:
            with concealer.errors():
                value = work()
            return concealer.record(value) if phase == "check" else value

        return site.perform(phase, label, concealed)

    return replace(site, perform=perform)


def not_started(case: Case, error: Exception) -> Outcome:
    checks = [replace(_broke(name, error), case=case.name) for name in case.checks.names]
    return Outcome(case=case.name, checks=checks, about=provenance.of_case(case))


def _attempt(case: Case, folder: CaseFolder, site: Site, outcome: Outcome) -> None:
    """Runs the checks that have no verdict yet. A check that failed has one, so it is never tried again."""
    if not outcome.checks:
        for earlier in (folder.measured, folder.history, folder.step_trace):  # must not pass for this attempt's
            earlier.unlink(missing_ok=True)
    wanted = site.engine.provision(
        case.ranks, cpu=site.cpu, require_gpus=site.require_gpus, alone=case.checks.speed is not None
    )
    with ExitStack() as held:
        allocation = site.perform("provision", "devices", lambda: held.enter_context(wanted))
        outcome.about["devices"] = provenance.of_devices(allocation.devices)
        runner = _RememberingRunner(allocation, folder, site.progress, site.cancelled)
        held.callback(runner.tidy)
        if site.proofs is not None and case.ranks > 1:
            outcome.about["preflight"] = _preflight(case, runner, site, site.proofs)
        trial = Trial(case, runner, site.perform)
        for name in _unjudged(case, outcome):
            try:
                outcome.checks.append(site.perform("check", name, _CHECKS[name](trial)))
            except (MachineError, OSError):
                raise
            except Exception as error:  # the other checks can still be judged
                outcome.checks.append(_broke(name, error))
        outcome.about["versions"] = provenance.of_frameworks((each.name, each.files) for each in runner.trained)


def _preflight(case: Case, runner: Runner, site: Site, proofs: dict[object, list[str]]) -> list[str]:
    """A proof costs an import of the framework, so cases on the same ranks and software share one."""
    setup = max(case.sides, key=lambda side: side.ranks)
    key = (setup.python, preflight.framework_of(setup), tuple(runner.allocation.slots))

    def prove() -> list[str]:
        lines = preflight.prove(runner, setup)
        for line in lines:
            site.progress(line)
        return lines

    if key not in proofs:
        proofs[key] = site.perform("preflight", "collectives", prove)
    return proofs[key]


@dataclass
class _RememberingRunner(Runner):
    trained: list[Running] = field(default_factory=list)

    @contextmanager
    def start(self, name: str, setup: Setup, plan: Plan = Plan()) -> Iterator[Running]:  # noqa: B008
        if self.cancelled():
            raise MachineError("The run was cancelled.")
        with super().start(name, setup, plan) as running:
            self.trained.append(running)
            yield running

    def tidy(self) -> None:
        for each in self.trained:
            shutil.rmtree(each.files.work, ignore_errors=True)


def _unjudged(case: Case, outcome: Outcome) -> list[str]:
    return case.checks.names[len(outcome.checks) :]


def _broke(check: str, error: Exception) -> CheckResult:
    if isinstance(error, InputError | MachineError | OSError):
        return CheckResult(check=check, verdict=Verdict.ERROR, summary=str(error))
    summary = f"instep itself broke, with {type(error).__name__}: {error}"
    return CheckResult(check=check, verdict=Verdict.ERROR, summary=summary, log=traceback.format_exc())


def _pause(seconds: float, cancelled: Callable[[], bool]) -> None:
    end = time.monotonic() + seconds
    while time.monotonic() < end and not cancelled():
        time.sleep(0.1)
