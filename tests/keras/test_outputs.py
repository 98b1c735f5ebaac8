"""The checks on files, output and conditions, on real ranks of a script that needs no framework."""

import pytest
from pydantic import ValidationError
from suite_kit import validate_only_case

from instep.errors import InputError
from instep.gates.outputs.conditions import check_all_ranks
from instep.gates.outputs.options import Compared, Condition, OutputRule
from instep.gates.outputs.printed import shown
from instep.gates.outputs.text import first_difference
from instep.records.trace import Header, Logged, RankTrace
from instep.suite.load import load_suite

SCRIPT = """
import os
rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
os.makedirs("events", exist_ok=True)
open(f"events/rank-{rank}", "w").close()
print(f"every rank says this")
if rank == 0:
    open("log.csv", "w").write(f"epoch,loss\\n0,{0.5 + world * 1e-5}\\n")
    open("marked.csv", "w", encoding="utf-16" if world == 1 else "utf-8-sig", newline="").write("a,1\\r\\n")
    open("weights.bin", "wb").write(bytes([0, 255, world]))
    print(f"1/2 - ETA: {world}s\\b\\b\\r2/2 - {world * 7}ms/step - loss: 0.25")
    print(f"ranks: {world}")
"""


def run(tmp_path, checks, program="script: train.py"):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "suite.yaml").write_text(f"cases:\n  - {{{program}, ranks: 2, checks: {checks}}}\n")
    return validate_only_case(load_suite(tmp_path / "suite.yaml")).checks[0]


def test_files_are_required_counted_and_compared(tmp_path):
    (tmp_path / "old.txt").write_text("from before")
    rules = {
        "log.csv": ("{atol: 1e-4}", "pass"),
        "./log.csv": ("{same: true}", "fail"),
        "marked.csv": ("{same: true}", "pass"),
        "*.bin": ("{same: true}", "fail"),
        "events": ("{count: 1}", "fail"),
        "events/*": ("{count: 2}", "pass"),
        "events/rank-*": ("{same: true}", "fail"),
        "old.txt": ("{}", "fail"),
        "core": ("{count: 0}", "pass"),
    }
    result = run(tmp_path, "{files: {" + ", ".join(f"'{name}': {rule}" for name, (rule, _) in rules.items()) + "}}")
    assert {figure.name: figure.verdict for figure in result.figures} == {name: v for name, (_, v) in rules.items()}
    causes = [finding.cause for finding in result.findings]
    assert causes == ["file-differs", "file-differs", "file-count", "file-differs", "file-missing"]
    assert "Line 2 is '0,0.50002'" in result.findings[0].message


@pytest.mark.parametrize(
    ("rule", "causes"),
    [
        ("lines: '^2/2', same: true, chief_only: true", []),
        ("lines: '^ranks', same: true", ["output-differs"]),
        ("lines: '^ranks', ignore: '[0-9]'", []),
        ("lines: says, same: true, chief_only: true", ["output-not-chief-only"]),
        ("lines: never printed, chief_only: true", ["output-missing"]),
    ],
)
def test_output_is_compared_and_kept_to_the_chief(tmp_path, rule, causes):
    result = run(tmp_path, f"{{output: {{{rule}}}}}")
    assert [finding.cause for finding in result.findings] == causes
    assert result.verdict == ("fail" if causes else "pass")


def test_a_commands_ranks_cannot_be_told_apart(tmp_path):
    result = run(tmp_path, "{output: {lines: hello, chief_only: true}}", "command: [echo, hello]")
    assert result.verdict == "inconclusive"


def test_a_comparison_needs_a_reference(tmp_path):
    with pytest.raises(InputError, match="nothing to compare with"):
        run(tmp_path, "{files: {log.csv: {same: true}}}", "script: train.py, reference: none")


@pytest.mark.parametrize("options", [{"lines": "x"}, {"lines": "(", "same": True}])
def test_a_rule_that_asks_nothing_or_cannot_be_read_is_refused(options):
    with pytest.raises(ValidationError):
        OutputRule(**options)


def test_a_progress_bar_counts_as_it_was_left(tmp_path):
    (tmp_path / "log").write_bytes(b"noise\n\x1b[1m1/4\x1b[0m 3s\x08\x08\r\x1b[1m4/4\x1b[0m 0s 12ms/step  \r\n")
    assert shown(tmp_path / "log", r"^\d/") == ["4/4 TIME TIME"]


def test_only_numbers_have_a_tolerance():
    rule = Compared(atol=0.1)
    assert not first_difference(["loss 1.0e0"], ["loss 1.05"], rule)
    assert all(first_difference([line], ["top1 1.0"], rule) for line in ("top1 1.2", "top5 1.0", "top1 nan"))
    assert "missing" in first_difference(["a"], ["a", "b"], rule)


@pytest.mark.parametrize(
    ("values", "condition", "failing"),
    [
        ([[3], [3]], Condition(same=True, min=1, max=3), None),
        ([[3], [4]], Condition(same=True), [1]),
        ([[3], [3, 3]], Condition(same=True), [1]),
        ([[0.9], [0.9, 0.1]], Condition(min=0.5), [1]),
        ([[float("nan")], [1]], Condition(), [0]),
        ([[1], []], Condition(), [1]),
        ([[1]], Condition(), [1]),
    ],
)
def test_a_condition_must_hold_on_every_rank(values, condition, failing):
    traces = [
        RankTrace(Header(rank, 2, "keras", "cpu", "", {}), logged=[Logged("x", value, 0, "report") for value in own])
        for rank, own in enumerate(values)
    ]
    result = check_all_ranks({"x": condition}, traces, 2)
    assert [finding.ranks for finding in result.findings] == ([failing] if failing else [])
    assert result.verdict == ("fail" if failing else "pass")
