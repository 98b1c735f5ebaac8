"""The checks on a full run's files, output and per-rank values."""

from instep.gates.full_runs import Collected
from instep.gates.outputs.conditions import check_all_ranks
from instep.gates.outputs.files import check_files
from instep.gates.outputs.printed import check_output
from instep.launch.training import broken
from instep.records.results import CheckResult
from instep.suite.models import Checks


def judge(collected: Collected, checks: Checks, name: str) -> CheckResult:
    runs = collected.runs
    for side in runs.sides if name in checks.comparing else [runs.candidate]:
        if not side.seeds[0].ok:
            return broken(name, side.name, side.seeds[0])
    candidate, reference = runs.candidate.seeds[0], next(iter(runs.reference.seeds), None)
    if name == "files":
        return check_files(checks.files or {}, candidate, reference)
    if name == "output" and checks.output:
        return check_output(checks.output, candidate, reference)
    return check_all_ranks(checks.all_ranks or {}, candidate.traces, candidate.setup.ranks)
