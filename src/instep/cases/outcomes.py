"""All that is known of a finished case, and its file, from which a retried run takes the cases that passed."""

import json
import traceback
from dataclasses import asdict, dataclass, field
from typing import Any

from instep.errors import InputError, MachineError
from instep.records.folders import write_whole
from instep.records.results import CheckResult, Verdict, worst
from instep.records.store import CaseFolder
from instep.render.words import gist
from instep.runs.stored_files import read_stored

FORMAT = 1


@dataclass(kw_only=True)
class Attempt:
    """An earlier attempt of the same run."""

    number: int
    verdict: Verdict
    summary: str
    fingerprint: str | None = None


@dataclass(kw_only=True)
class Outcome:
    case: str
    checks: list[CheckResult] = field(default_factory=list)
    about: dict[str, Any] = field(default_factory=dict)  # both sides' set-ups, the devices and the versions
    remarks: list[str] = field(default_factory=list)
    fingerprint: str | None = None  # of the files that it may have depended on
    attempt: int = 1
    earlier: list[Attempt] = field(default_factory=list)

    @property
    def verdict(self) -> Verdict:
        return worst(check.verdict for check in self.checks)

    @property
    def summary(self) -> str:
        """That of the first check with the case's verdict."""
        check = next(check for check in self.checks if check.verdict == self.verdict)
        return f"{check.check}: {gist(check)}"

    def as_attempt(self) -> Attempt:
        return Attempt(number=self.attempt, verdict=self.verdict, summary=self.summary, fingerprint=self.fingerprint)


def error_result(check: str, error: Exception) -> CheckResult:
    """Call it while the error is being handled."""
    if isinstance(error, InputError | MachineError | OSError):
        return CheckResult(check=check, verdict=Verdict.ERROR, summary=str(error))
    summary = f"instep itself broke, with {type(error).__name__}: {error}"
    return CheckResult(check=check, verdict=Verdict.ERROR, summary=summary, log=traceback.format_exc())


def write_outcome(folder: CaseFolder, outcome: Outcome) -> None:
    write_whole(folder.outcome, json.dumps({"format": FORMAT, **asdict(outcome)}, default=lambda number: number.item()))


def read_outcome(folder: CaseFolder) -> Outcome | None:
    remedy = "Delete it, and a retry trains that case again."
    outcome = read_stored(folder.outcome, Outcome, FORMAT, remedy)
    if outcome and not outcome.checks:
        raise InputError(f"Can't read {folder.outcome}: it holds no check. {remedy}")
    return outcome
