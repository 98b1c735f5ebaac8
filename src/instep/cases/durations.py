"""How a case's full runs count towards the times of its checks."""

from instep.gates.full_runs import FullRuns
from instep.gates.registry import GATES
from instep.suite.cases import Case


def training_seconds(case: Case, runs: FullRuns, check: str) -> float:
    """A training that several checks read is split evenly among them, so that their times add up to the case's."""
    gates = [name for name in case.checks.names if name in GATES or name in case.full.checks]
    comparing = [name for name in gates if case.full.uses_reference(name)]
    seconds = 0.0
    for side, readers in zip(runs.sides, (gates, comparing), strict=True):
        if check in readers:
            its_own = {"accuracy": side.seeds[1:], "speed": side.repeats}.get(check, [])
            seconds += sum(first.seconds for first in side.seeds[:1]) / len(readers)
            seconds += sum(training.seconds for training in its_own)
    return seconds
