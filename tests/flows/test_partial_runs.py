"""`--check` runs some kinds of check, and misleads nothing that reads runs."""

import itertools
from types import SimpleNamespace

import pytest
from suite_kit import run_of, write_suite

from instep.cases.attempts import Attempts
from instep.cases.durations import training_seconds
from instep.cases.outcomes import Outcome
from instep.cases.run import Run, ready_suite
from instep.cli import main
from instep.gates.full_runs import FullRuns, Side
from instep.records.results import CheckResult, Finding, Verdict
from instep.render.notice import notice_of
from instep.render.terminal import as_text
from instep.render.words import label, news
from instep.runs import past
from instep.runs.measured import Measured
from instep.runs.trends import load_trends

CHECKS = "steps: {}, parity: {loss: {atol: 1}}, accuracy: {loss: {max: 1}}, speed: {min_throughput: 1}"
MARKS = (f"m{number:04}" for number in itertools.count())


@pytest.fixture
def path(tmp_path):
    cases = f"name: a, checks: {{{CHECKS}}}, expect_failure: known", "name: b, checks: {accuracy: {loss: {max: 1}}}"
    return str(write_suite(tmp_path, *(f"script: train.py, {case}" for case in cases), top="name: nightly"))


def play(path, *kinds, failing=(), loss=1.0):
    run = Run(ready_suite(path, checks=kinds), next(MARKS))
    for case in run.suite.cases:
        checks = [
            CheckResult(case=case.name, check=name, verdict=Verdict.PASS, summary="") for name in case.checks.names
        ]
        for check in checks:
            if check.check in failing:
                check.verdict, check.findings = Verdict.FAIL, [Finding(cause=check.check, stage="metric", message="")]
        Measured(case=case.name, finals={"loss": loss}).write(run.folder.case(case.name).measured)
        run.record(Outcome(case=case.name, checks=checks))
    return run


def test_only_the_chosen_kinds_decide_what_is_trained(path):
    [case] = ready_suite(path, checks=["steps"]).cases
    assert (case.name, case.checks.names, case.full.checks) == ("a", ["steps"], [])
    case, _ = ready_suite(path, checks=["accuracy", "steps"]).cases
    assert (case.checks.names, case.full.uses_reference(), case.full.speed) == (["steps", "accuracy"], False, None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--check", "step"], "There is no kind of check `step`. Did you mean `steps`?"),
        (["--check", "steps", "--check", "resume"], "has the check `resume`"),
        (["--case", "b", "--check", "steps"], "or choose among: accuracy."),
    ],
)
def test_a_kind_that_would_run_nothing_is_refused(path, options, message, capsys, instep_home):
    assert main(["run", path, *options]) == 2
    assert message in capsys.readouterr().err and not list(instep_home.iterdir())


def test_the_result_says_what_was_left_out_and_how_to_repeat_it(path):
    result = play(path, "steps").result()
    assert result.to_json()["left_out"] == {"a": ["parity", "accuracy", "speed"], "b": ["accuracy"]}
    lines = as_text(result).splitlines()
    assert "Left out of this run: parity of a; accuracy of a, b; speed of a." in lines
    assert lines[-1] == "PASS  1 check: 1 passed; 4 more left out"
    assert result.about["cases"][0]["reproduce"].endswith("--case=a --check=steps")


def test_runs_are_compared_on_the_same_checks(path, monkeypatch):
    monkeypatch.setattr(past, "LOOK_BACK", 2)
    night = play(path, failing=["speed"])
    quiet = play(path, "steps").result()
    assert (news(quiet), notice_of(quiet)) == ([], None)
    assert news(play(path, "steps", failing=["steps"]).result()) == [f"a: fail now, pass in run {quiet.about['run']}."]
    assert "RECOVERED" in notice_of(play(path, "steps").result()).subject
    next_night = play(path, failing=["speed"]).result()
    assert next_night.about["cases"][0]["last_run"] == {"run": night.folder.id, "verdict": "fail", "causes": ["speed"]}


def test_a_case_that_ran_in_part_is_no_point_of_a_trend_even_if_its_run_was_killed(path):
    play(path)
    owner = play(path, "accuracy", loss=2.0).suite.owner
    killed = Run(ready_suite(path, checks=["parity"]), next(MARKS))
    Measured(case="a", finals={"loss": 3.0}).write(killed.folder.case("a").measured)
    assert {trend.case: trend.values for trend in load_trends(owner, last=2)} == {"a": [1.0], "b": [1.0, 2.0]}


def test_a_case_that_ran_in_part_is_not_accepted(path, tmp_path, capsys):
    play(path, "accuracy")
    assert main(["baseline", "accept", path]) == 2
    assert "left out steps, parity, speed of case a" in capsys.readouterr().err
    assert not (tmp_path / "baseline.json").exists()


def test_partial_runs_push_no_whole_one_out(path):
    old_night, night, old, new = play(path), play(path), play(path, "steps"), play(path, "steps")
    assert past.prune(new.suite.owner, 1) == [old.folder.id, old_night.folder.id]
    assert night.folder.case("a").outcome.exists()


@pytest.mark.parametrize(("verdict", "wanted"), [("pass", "PASS"), ("fail", "XFAIL")])
def test_an_expected_failure_may_lie_in_what_was_left_out(path, verdict, wanted):
    run = run_of(ready_suite(path, checks=["steps"]))
    attempts = Attempts(run, run.suite.cases[0], print)
    faults = [Finding(cause="gradient-scale", stage="gradient", message="")] * (verdict == "fail")
    attempts.add(CheckResult(check="steps", verdict=Verdict(verdict), summary="", findings=faults))
    assert label(attempts.outcome().checks[0]) == wanted


def test_each_training_counts_towards_the_checks_that_read_it(path):
    def took(*seconds):
        return [SimpleNamespace(seconds=each) for each in seconds]

    case = ready_suite(path).cases[0]
    runs = FullRuns(case.full, None, Side("candidate", took(3, 20), took(300)), Side("reference", took(4000)))
    assert [training_seconds(case, runs, name) for name in ("parity", "accuracy", "speed")] == [4001, 21, 301]
