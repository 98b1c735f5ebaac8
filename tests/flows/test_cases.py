"""Cases on real trainings, outside any flow."""

import threading
from contextlib import contextmanager

import pandas as pd
import pytest
from suite_kit import processes_with, quick, run_of, write_suite

from instep.cases import attempts
from instep.errors import MachineError
from instep.flows.case import validate_case
from instep.launch.engines.local import LocalEngine
from instep.records.results import Result
from instep.records.store import CaseFolder
from instep.render.terminal import as_text
from instep.suite.load import load_suite

PAIR = "script: train.py, ranks: 2, history: log.csv, timeout: 600"
PARITY = "parity: {loss: {atol: 1e-4}}"


@pytest.fixture
def folder(instep_home):
    """Finds the one case's."""
    return lambda: CaseFolder(next(instep_home.glob("runs/*/*/cases/*")))


@pytest.fixture
def run(tmp_path):
    def run(text, top="engine: {cpu: true}", **changes):
        suite_run = run_of(load_suite(write_suite(tmp_path, text, top=top)))
        vars(suite_run).update(changes)
        outcome = validate_case(suite_run, suite_run.suite.cases[0])
        print(as_text(Result(checks=outcome.checks)))
        return outcome

    return run


def verdicts(outcome):
    return {check.check: check.verdict for check in outcome.checks}


def causes(outcome):
    return {
        (each.cause, each.metric) for check in outcome.checks for each in check.findings if each.severity == "fault"
    }


def test_a_healthy_script_that_resumes_by_itself_passes_and_leaves_the_users_files_alone(run, tmp_path, folder):
    (tmp_path / "log.csv").write_text("mine")
    checks = f"{PARITY}, accuracy: {{val_accuracy: {{min: 0.7, margin: 0.01}}}}, speed: {{min_throughput: 0.01}}"
    outcome = run(f"{PAIR}, args: [--checkpoint, last.pt], checks: {{{checks}}}")
    assert verdicts(outcome) == {"parity": "pass", "accuracy": "pass", "speed": "pass"}
    assert (tmp_path / "log.csv").read_text() == "mine" and not (tmp_path / "last.pt").exists()
    assert all(check.seconds > 0.1 and check.script == str(tmp_path / "train.py") for check in outcome.checks)
    history = pd.read_parquet(folder().history)
    assert {"loss", "val_accuracy"} <= set(history.metric)
    assert [len(curve.values) for curve in outcome.checks[0].curves] == [24, 24]
    assert outcome.about["devices"]["backend"] == "gloo"
    assert outcome.about["versions"]["reference"]["torch"].startswith("2.")
    assert outcome.about["candidate"]["args"] == ["--checkpoint", "last.pt"]


def test_another_rate_an_unreachable_floor_and_a_metric_that_was_never_logged_each_fail(run):
    accuracy = "accuracy: {val_accuracy: {min: 1.01}, f1: {min: 0}}"
    outcome = run(f"{PAIR}, reference: {{args: [--lr, 0.2]}}, checks: {{{PARITY}, {accuracy}}}")
    assert verdicts(outcome) == {"parity": "fail", "accuracy": "fail"}
    assert causes(outcome) == {("parity", "loss"), ("accuracy", "val_accuracy"), ("missing-metric", "f1")}


@pytest.mark.slow
def test_a_slowed_step_fails(run):
    sides = "script: train.py, ranks: 1, args: [--pause, 0.1], reference: {args: []}"
    outcome = run(f"{sides}, checks: {{speed: {{max_slowdown: 0.1}}}}")
    assert verdicts(outcome) == {"speed": "fail"}


@pytest.mark.slow
def test_a_nan_loss_fails_even_where_both_sides_have_it(run):
    outcome = run(f"{PAIR}, args: [--nan-at, 5], checks: {{{PARITY}}}")
    assert causes(outcome) == {("not-finite", "loss")}


@pytest.mark.slow
def test_the_step_check_runs_in_a_suite_and_a_known_fault_can_be_expected(run):
    expected = "expect_failure: {reason: it sums the gradients, causes: gradient-scale}"
    [check] = run(f"{PAIR}, checks: {{steps: {{args: [--summed]}}}}, {expected}").checks
    assert check.verdict == "pass"
    assert {"gradient-scale", "expected-failure"} <= {finding.cause for finding in check.findings}


@pytest.mark.parametrize(
    "command",
    [
        pytest.param("bash launch.sh {ranks} {port}", marks=pytest.mark.slow),
        pytest.param(
            "accelerate launch --num_processes {ranks} --main_process_port {port} accelerated.py",
            marks=pytest.mark.slow,
        ),
    ],
    ids=["torchrun-and-hydra", "accelerate"],
)
def test_a_launch_command_passes(run, tmp_path, folder, command):
    outcome = run(f"command: '{command}', ranks: 2, checks: {{{PARITY}, accuracy: {{loss: {{max: 0.6}}}}}}")
    assert verdicts(outcome) == {"parity": "pass", "accuracy": "pass"}
    assert len(list(folder().root.glob("candidate/trace-*"))) == 2
    assert not (tmp_path / "outputs").exists()


def test_a_crash_is_an_error_with_the_first_traceback_whatever_the_case_expects(run):
    [check] = run(f"{PAIR}, args: [--crash-at, 2], expect_failure: known, checks: {{{PARITY}}}").checks
    assert check.verdict.exit_code == 4
    assert "Rank 1 died first, with KeyError: 'no such label'" in check.summary
    assert "Traceback" in check.log


def test_a_hang_ends_at_its_timeout_and_leaves_no_process(run, tmp_path):
    [check] = run(quick("stuck", "hang", tmp_path, more="timeout: 1.5")).checks
    assert check.verdict.exit_code == 4 and "timeout of 1.5 s" in check.summary
    assert not processes_with(tmp_path)


def test_a_secret_reaches_the_training_and_no_file_or_result(run, folder, monkeypatch):
    monkeypatch.setattr("instep.tasks.provision._load_secret", lambda variable, block: "hunter2-hunter2")
    outcome = run(quick("leaky", "crash", more="secrets: {TOKEN: token}"))
    assert "the token *** was refused" in outcome.checks[0].log
    assert "hunter2" not in repr(outcome)
    assert not [path for path in folder().root.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]


class Unreliable:
    def __init__(self, *errors):
        self.errors, self.calls = list(errors), 0

    @contextmanager
    def provision(self, ranks, sides, **options):
        self.calls += 1
        if self.errors:
            raise self.errors.pop()
        with LocalEngine().provision(ranks, sides, **options) as allocation:
            yield allocation


LOST = MachineError("The node was lost.", passing=True)


@pytest.mark.parametrize(
    ("errors", "score", "verdict", "calls"),
    [
        ([LOST], 0.95, "pass", 2),
        ([LOST] * 5, 0.95, "error", 3),
        ([MachineError("The job was refused.")], 0.95, "error", 1),
        ([ZeroDivisionError()], 0.95, "error", 1),
        ([], 0.5, "fail", 1),
    ],
)
def test_a_broken_machine_is_tried_again_and_a_failed_check_never(run, monkeypatch, errors, score, verdict, calls):
    monkeypatch.setattr(attempts, "RETRY_SECONDS", (0, 0))
    engine = Unreliable(*errors)
    outcome = run(quick("case", score), engine=lambda progress: engine)
    assert (outcome.verdict, engine.calls, len(outcome.remarks)) == (verdict, calls, calls - 1)


def test_required_gpus_that_are_missing_are_an_error(run, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    [check] = run(quick("case", 1), top="require_gpus: true").checks
    assert check.verdict == "error" and "GPUs are required" in check.summary


def test_a_case_queues_while_another_measures_speed_and_can_be_cancelled_there(run):
    heard, stopped = [], threading.Event()
    engine = LocalEngine(cancelled=stopped.is_set, progress=lambda line: (heard.append(line), stopped.set()))
    with LocalEngine().provision(1, cpu=True, alone=True), pytest.raises(MachineError, match="cancelled"):
        run(quick("case", 1), engine=lambda progress: engine, stopped=stopped)
    assert heard == ["waiting for devices that another case or run holds"]


@pytest.mark.slow
def test_cases_on_the_same_ranks_share_one_preflight(run, instep_home):
    proofs = {}
    outcomes = [run(quick("case", 1).replace("ranks: 1", "ranks: 2"), proofs=proofs) for _ in range(2)]
    assert len(list(instep_home.glob("runs/*/*/cases/case/preflight"))) == 1
    assert all("a sum of ones is 2" in outcome.about["preflight"][-1] for outcome in outcomes)
