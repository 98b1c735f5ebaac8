"""A case's verdicts so far, and whether a fault of the machine earns it another attempt."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace

from instep.cases import provenance
from instep.cases.job import CaseJob
from instep.cases.outcomes import Outcome, error_result
from instep.cases.run import Run
from instep.cases.since import explain_regression
from instep.cases.verdicts import apply_expected_failure, explain_parity, is_news
from instep.records.results import CheckResult
from instep.suite.cases import Case

# The pause before each further attempt, after a fault of the machine that may pass.
RETRY_SECONDS = (2.0, 20.0)


class Attempts:
    """Each attempt is a context that takes its errors. A check that has a verdict is never tried again."""

    def __init__(self, run: Run, case: Case, progress: Callable[[str], None]) -> None:
        self._run, self._case, self._progress = run, case, progress
        self._outcome = Outcome(case=case.name, about=provenance.of_case(case))
        self._job: CaseJob | None = None
        self._last_verdict_at = time.monotonic()
        self._imported: set[str] = set()
        self._watched: CheckResult | None = None

    @property
    def open_checks(self) -> list[str]:
        judged = {check.check for check in self._outcome.checks}
        return [name for name in self._case.checks.names if name not in judged]

    def __iter__(self) -> Iterator[AbstractContextManager[None]]:
        folder = self._run.folder.case(self._case.name)
        for pause in (*RETRY_SECONDS, None):
            if not self._outcome.checks:
                for earlier in (folder.measured, folder.history, folder.step_trace):  # must not pass for this attempt's
                    earlier.unlink(missing_ok=True)
            if self.open_checks:
                yield self._attempt(pause)

    def runs_on(self, job: CaseJob) -> None:
        self._job = job

    def add(self, result: CheckResult) -> None:
        result.script = self._case.candidate.main_file
        self._outcome.checks.append(result)
        self._last_verdict_at = time.monotonic()

    def outcome(self) -> Outcome:
        checks = self._outcome.checks
        checks.sort(key=lambda check: self._case.checks.names.index(check.check))
        if self._watched and is_news(self._watched, checks):
            self.add(self._watched)
        explain_parity(checks)
        apply_expected_failure(checks, self._case.expect_failure, whole=self._case.name not in self._run.suite.left_out)
        explain_regression(self._run, self._case, self._outcome, self._imported)
        return self._outcome

    @contextmanager
    def _attempt(self, pause: float | None) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the suite's other cases can still run
            if self._run.stopped.is_set():
                raise
            if pause is None or not getattr(error, "passing", False):
                lost, unjudged = time.monotonic() - self._last_verdict_at, self.open_checks
                for name in unjudged:
                    self.add(replace(error_result(name, error), case=self._case.name, seconds=lost / len(unjudged)))
            else:
                self._outcome.remarks.append(f"Tried again after a fault of the machine: {error}")
                self._progress(f"{self._case.name}: {error} Trying again in {pause:g} s.")
                self._run.stopped.wait(pause)
        finally:
            if job := self._job:
                self._job = None
                self._outcome.about |= job.about()
                self._imported |= job.imported()
                self._watched = job.watched
                self._outcome.remarks += job.runner.remarks
