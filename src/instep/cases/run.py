"""One run of a suite: its folder, its cases' outcomes so far, and the result that they add up to."""

import copy
import os
import shlex
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from instep.cases import provenance
from instep.cases.outcomes import Attempt, Outcome, error_result, read_outcome, write_outcome
from instep.errors import InputError, MachineError
from instep.gates.baseline import BaselineSource
from instep.launch.engines import hardware
from instep.launch.engines.base import Engine
from instep.launch.engines.choice import engine_for
from instep.launch.engines.local import usable_gpus
from instep.launch.software import check_startable
from instep.records.results import Result, Verdict
from instep.render.words import left_out_remark, other_cases_remark
from instep.runs import past
from instep.runs.store import create_run, write_result
from instep.suite.cases import Case
from instep.suite.load import Suite, load_suite
from instep.suite.selection import only_checks

MAX_SIDE_BY_SIDE = 8


def ready_suite(suite: str, cases: Sequence[str] = (), checks: Sequence[str] = ()) -> Suite:
    """The suite's chosen cases and kinds of check, or an InputError that names all the cases that can't start."""
    chosen = only_checks(load_suite(suite).only(cases), checks)
    problems = [
        f"Case {case.name}: {{secret:{name}}} has no value. Export {name}, or name its Secret block under `secrets`."
        for case in chosen.cases
        for name in dict.fromkeys(name for side in case.sides for name in side.wanted_secrets)
        if name not in case.secrets and name not in os.environ
    ]
    for case in chosen.cases:
        try:
            for side in case.sides:
                check_startable(side)
            BaselineSource.of(case.full)
        except InputError as error:
            problems.append(f"Case {case.name}: {error}")
    if problems:
        raise InputError("\n".join(problems[:10]))
    return chosen


class Run:
    """A run's attempts share one folder, which `mark` finds again."""

    def __init__(self, suite: Suite, mark: str, attempt: int = 1) -> None:
        self.suite = suite
        self.attempt = attempt
        again = [folder for folder in past.runs_of(suite.owner) if folder.id.endswith(f"-{mark}")]
        self.folder = again[0] if again else create_run(suite.owner, mark)
        for case in suite.cases:  # a retry refuses a damaged one before anything starts
            read_outcome(self.folder.case(case.name))
        self.outcomes: dict[str, Outcome] = {}
        self.stopped = threading.Event()
        self.proofs: dict[object, list[str]] = {}
        self.remarks = [left_out_remark(suite.left_out)] if suite.left_out else []
        self.remarks += [other_cases_remark(suite.other_cases)] if suite.other_cases else []
        self.about: dict[str, Any] = provenance.of_suite(suite) | {
            "run": self.folder.id,
            "attempt": attempt,
            "started": _now(),
        }
        self.about |= {"left_out": suite.left_out, "cases_left_out": suite.other_cases}
        names = [case.name for case in suite.cases]
        self._before = past.last_verdicts(suite.owner, names, before=self.folder, left_out=suite.left_out)
        self._fingerprints: dict[str, str | None] = {}
        self._writing = threading.Lock()
        if suite.left_out and not again:  # or, killed early, it would leave figures that pass for a whole run's
            write_result(self.folder.result, self.result())

    @property
    def on_cluster(self) -> bool:
        return self.suite.settings.engine.kind != "local"

    @property
    def cpu(self) -> bool:
        return self.suite.settings.engine.cpu

    def engine(self, progress: Callable[[str], None]) -> Engine:
        return engine_for(self.suite.settings.engine, cancelled=self.stopped.is_set, progress=progress)

    def batches(self) -> list[tuple[list[Case], int]]:
        """The cases in the order in which they run, and how many of each batch may run at once."""
        if self.on_cluster:  # each job gets cores and GPUs of its own
            return [(self.suite.cases, MAX_SIDE_BY_SIDE)]
        timed = [case for case in self.suite.cases if case.checks.speed]
        others = [case for case in self.suite.cases if not case.checks.speed]
        ranks = [case.ranks for case in others] or [1]
        gpus = 0 if self.cpu or not others else len(usable_gpus([case.candidate for case in others]).gpus)
        # GPUs are queued for, so the smallest case sets the number. Cores are not, so there the largest does.
        width = gpus // min(ranks) if gpus >= max(ranks) else hardware.cores() // max(ranks)
        return [(others, max(1, min(width, MAX_SIDE_BY_SIDE))), (timed, 1)]

    def reusable(self, case: Case) -> Outcome | None:
        """The case's outcome in an earlier attempt, if it passed and nothing that it rests on has changed since."""
        fingerprint = self._fingerprints[case.name] = provenance.fingerprint(self.suite, case)
        stored = read_outcome(self.folder.case(case.name))
        if stored and stored.verdict == Verdict.PASS and fingerprint and stored.fingerprint == fingerprint:
            return stored
        return None

    def record(self, outcome: Outcome, *, reused: bool = False) -> None:
        """Stores the outcome and the result so far, which then survive whatever happens to the run."""
        folder = self.folder.case(outcome.case)
        if not reused:
            if stored := read_outcome(folder):
                outcome.earlier = [*stored.earlier, stored.as_attempt()]
            outcome.attempt, outcome.fingerprint = self.attempt, self._fingerprints.get(outcome.case)
        with self._writing:
            self.outcomes[outcome.case] = outcome
            try:
                write_outcome(folder, outcome)
                write_result(self.folder.result, self.result())
            except OSError as error:
                self.remarks.append(f"The outcome of {outcome.case} could not be stored: {error}")

    def result(self) -> Result:
        """Covers every case. One that has not finished counts as an error."""
        outcomes = [self.outcomes.get(case.name) or _unfinished(case) for case in self.suite.cases]
        about = copy.deepcopy(self.about)
        for outcome in outcomes:
            about["versions"] = outcome.about.get("versions", {}).get("candidate", {}) | about["versions"]
        devices = (outcome.about["devices"]["description"] for outcome in outcomes if "devices" in outcome.about)
        about |= {
            "ended": _now() if len(self.outcomes) == len(outcomes) else None,
            "folder": str(self.folder.root),
            "devices": "; ".join(dict.fromkeys(devices)),
            "remarks": list(self.remarks),
            "cases": [self.describe(outcome) for outcome in outcomes],
        }
        return Result(checks=[check for outcome in outcomes for check in outcome.checks], about=about)

    def describe(self, outcome: Outcome) -> dict[str, Any]:
        remarks = [f"Attempt {each.number} ended as {each.verdict}. {each.summary}" for each in outcome.earlier]
        if outcome.attempt < self.attempt and outcome.case in self.outcomes:
            remarks.append(f"Passed in attempt {outcome.attempt}, and was not trained again.")
        options = [f"--case={outcome.case}"]
        if outcome.case in self.suite.left_out:
            options += [f"--check={check.check}" for check in outcome.checks if check.check != "watch"]
        return {
            "name": outcome.case,
            "verdict": outcome.verdict,
            **outcome.about,
            "attempt": outcome.attempt,
            "earlier_attempts": [_describe_attempt(attempt, outcome) for attempt in outcome.earlier],
            "last_run": self._before.get(outcome.case),
            "remarks": [*remarks, *outcome.remarks],
            "reproduce": shlex.join(["instep", "run", str(self.suite.path), *options]),
        }


def _describe_attempt(attempt: Attempt, latest: Outcome) -> dict[str, Any]:
    changed = attempt.fingerprint != latest.fingerprint if attempt.fingerprint and latest.fingerprint else None
    return {"number": attempt.number, "verdict": attempt.verdict, "summary": attempt.summary, "changed_since": changed}


def _unfinished(case: Case) -> Outcome:
    error = MachineError("The run had not finished this case when its result was written.")
    checks = [replace(error_result(name, error), case=case.name) for name in case.checks.names]
    return Outcome(case=case.name, checks=checks, about=provenance.of_case(case))


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
