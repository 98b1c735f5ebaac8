"""Does the chief print what the reference does, and do the other ranks keep quiet?"""

import re
from pathlib import Path

from instep.gates.gate import Gate
from instep.gates.outputs.options import OutputRule
from instep.gates.outputs.text import first_difference, limit_of
from instep.gates.scorecard import Scorecard
from instep.records.numbers import counted
from instep.records.results import CheckResult
from instep.records.setups import Training

_COLOURS = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|\x08")
_TIMINGS = re.compile(
    r"\b\d+(\.\d+)? ?(ns|us|µs|ms|s|it)(/(step|epoch|sample|it|s))?\b|\b\d+:\d\d(:\d\d)?(\.\d+)?\b",
)


def check_output(rule: OutputRule, candidate: Training, reference: Training | None) -> CheckResult:
    card = Scorecard("output")
    chief = _printed(candidate, 0, rule.lines)
    if not chief:
        message = f"The chief printed no line that matches {rule.lines}."
        card.failed("the chief's output", "no line", "at least 1", "output-missing", message)
        return card.result()
    if rule.compares and reference:
        if difference := first_difference(chief, _printed(reference, 0, rule.lines), rule):
            message = f"The chief's output differs from the reference's, timings aside.\n{difference}"
            card.failed("the chief's output", "differs", limit_of(rule), "output-differs", message, ranks=[0])
        else:
            card.passed("the chief's output", f"{counted(len(chief), 'line')}, the same", limit_of(rule))
    if rule.chief_only:
        _others_keep_quiet(card, rule, candidate)
    return card.result()


def _others_keep_quiet(card: Scorecard, rule: OutputRule, training: Training) -> None:
    name, others = "other ranks' output", range(1, training.setup.ranks)
    if others and not training.files.log(1).exists():
        message = "The ranks of a command share one log, so it can't be told which of them printed a line."
        hint = "Name the `script` in place of the `command`, and instep starts its ranks with a log each."
        card.undecided(name, "unknown", "no line", "one-log", message, hint=hint)
        return
    loud = {rank: lines for rank in others if (lines := _printed(training, rank, rule.lines))}
    if not loud:
        card.passed(name, "no line", "no line")
        return
    rank, lines = next(iter(loud.items()))
    message = f"Rank {rank} prints {counted(len(lines), 'line')} that only the chief should.\nFirst: {lines[0][:200]}"
    observed = counted(sum(map(len, loud.values())), "line")
    card.failed(name, observed, "no line", "output-not-chief-only", message, ranks=list(loud))


def _printed(training: Training, rank: int, pattern: str) -> list[str]:
    with training.printed(rank) as log:
        return shown(log, pattern)


def shown(log: Path, pattern: str) -> list[str]:
    """The matching lines as a terminal would leave them, with their timings masked."""
    if not log.exists():
        return []
    with log.open(encoding="utf-8", errors="replace", newline="\n") as file:
        lines = (_COLOURS.sub("", line).rstrip().rpartition("\r")[2] for line in file)
        return [_TIMINGS.sub("TIME", line) for line in lines if re.search(pattern, line)]


OUTPUT = Gate(
    name="output",
    options=OutputRule,
    judge=lambda histories, rule: check_output(rule, histories.candidate, histories.reference),
    needs_reference=lambda rule: rule.compares,
    reads_histories=False,
)
