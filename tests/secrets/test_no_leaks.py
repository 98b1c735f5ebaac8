"""No secret reaches what instep prints or keeps. The trainings are real, and spared torch's import."""

import json
import subprocess
import sys

import pytest
from suite_kit import validate_case, validate_only_case

from instep.cases.attempts import Attempts
from instep.cases.run import Run
from instep.cli import main
from instep.errors import InputError
from instep.gates.baseline import BaselineSource
from instep.launch.engines.local import LocalEngine
from instep.launch.training import Runner
from instep.records.store import CaseFolder
from instep.suite.load import load_suite

LEAKY = """
import os, sys
from instep.probe.session import current_session

current_session().open(rank=int(os.environ.get("RANK", 0)), world=1, framework="torch", device="cpu", backend="")
told = f"{sys.argv[1:]} {os.environ.get('MY_TOKEN')} {os.environ['SHELL_TOKEN']}"
print("settings:", told)
print("step 1 val_accuracy 0.95")
if "--crash" in sys.argv:
    raise RuntimeError(f"401 for {told} {'.' * 250} {os.environ['SHELL_TOKEN'] * 20}")
"""
ARGS = ["--api-key", "LEAKED111aaa", "--db=postgres://u:LEAKED222bbb@db.invalid/x", "--max-tokens", "512"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text(LEAKY)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SHELL_TOKEN", "LEAKED333ccc")


def leaking(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert files
    return [
        path for path in files if b"LEAKED3" in (held := path.read_bytes()) or b"LEAKED1" in held or b"LEAKED2" in held
    ]


def suite_of(tmp_path, **case):
    case = {"ranks": 1, "reference": "none", "checks": {"all_ranks": "loss"}} | case
    (tmp_path / "suite.yaml").write_text(json.dumps({"cases": [case]}))
    return load_suite(tmp_path / "suite.yaml")


@pytest.mark.parametrize("program", [["train.py"], ["--", "env", "MY_TOKEN=LEAKED111ddd", sys.executable, "train.py"]])
def test_check_leaves_no_secret_of_a_crash(program, instep_home, capsys):
    assert main(["check", "--cpu", *program, *ARGS, "--crash"]) == 4
    shown = "".join(capsys.readouterr())
    assert "401 for" in shown and "'--max-tokens', '512'" in shown
    assert "LEAKED1" not in shown and "LEAKED2" not in shown and "LEAKED333" not in shown
    assert not leaking(instep_home)


def test_checks_judge_what_was_printed_and_their_watcher_sees_no_secret(tmp_path, instep_home, monkeypatch):
    sides = {"env": {"MY_TOKEN": "LEAKED111ddd"}, "reference": {"env": {"MY_TOKEN": "LEAKED222eee"}}}
    checks = {"output": {"lines": "settings", "same": True}}
    suite = suite_of(tmp_path, script="train.py", args=ARGS, checks=checks, **sides)
    seen, add = [], Attempts.add

    def watch(attempts, result):
        assert not leaking(instep_home)
        seen.append(result)
        add(attempts, result)

    monkeypatch.setattr(Attempts, "add", watch)
    outcome = validate_only_case(suite)
    assert [finding.cause for finding in seen[0].findings] == ["output-differs"]  # in nothing but the tokens
    assert "LEAKED" not in repr([seen, outcome])
    assert outcome.about["candidate"]["args"] == ["--api-key", "***", "--db=postgres://u:***@db.invalid/x", *ARGS[3:]]


def test_names_made_of_a_command_or_a_matrix_hold_no_secret_and_stay_apart(tmp_path, capsys):
    command = ["bash", "-c", "API_KEY=LEAKED111aaa python train.py"]
    matrix = {"who": ["LEAKED222aaa", "LEAKED222bbb"]}
    suite = suite_of(tmp_path, command=command, env={"HF_TOKEN": "{who}"}, args=ARGS, matrix=matrix)
    name = "bash -c API_KEY=*** python train.py[who=***]"
    assert [case.name for case in suite.cases] == [name, f"{name} #2"]
    assert main(["run", "--list", "suite.yaml"]) == 0
    assert "LEAKED" not in capsys.readouterr().out


@pytest.mark.parametrize(
    "line",
    [
        "env: MY_TOKEN=LEAKED111aaa",
        "env: {MY_TOKEN:LEAKED111aaa, A: [b]}",
        f"env: {'A' * 40}_TOKEN=LEAKED111aaabbbcccdddeee",
        "api_key=LEAKED111aaa: 1",
        'matrix: {args: ["--token LEAKED111aaa \'"]}',
        "ranks: postgres://u:LEAKED111aaa@db.invalid",
    ],
)
def test_a_mistake_in_a_suite_is_told_without_its_secret(tmp_path, line):
    (tmp_path / "suite.yaml").write_text(f"cases:\n  - script: train.py\n    checks: {{steps: }}\n    {line}\n")
    with pytest.raises(InputError, match=r"suite\.yaml, line") as refusal:
        load_suite(tmp_path / "suite.yaml")
    assert "LEAKED" not in str(refusal.value)


def test_wrong_usage_is_told_without_its_secret(capsys):
    assert main(["check", "--", "API_KEY=LEAKED111aaa", "python", "train.py"]) == 2
    with pytest.raises(SystemExit):
        main(["run", "suite.yaml", "--api-key", "LEAKED111aaa"])
    told = capsys.readouterr().err
    assert "API_KEY=*** was not found" in told and "--api-key ***" in told and "LEAKED" not in told


def test_init_writes_variables_in_place_of_secrets_and_a_run_fills_them_in(tmp_path, instep_home, monkeypatch, capsys):
    arguments = [*ARGS, "--hub", "LEAKED333ccc", "--split", "test", "--password", "test"]
    assert main(["init", "train.py", *arguments]) == 0
    assert "LEAKED" not in (tmp_path / "suite.yaml").read_text() + "".join(capsys.readouterr())
    assert main(["run", "--list", "suite.yaml"]) == 2
    assert "{secret:API_KEY} has no value. Export API_KEY" in capsys.readouterr().err

    for name, value in {"API_KEY": "LEAKED111aaa", "PASSWORD": "LEAKED222bbb", "PASSWORD_2": "test"}.items():
        monkeypatch.setenv(name, value)
    [case] = load_suite("suite.yaml").cases
    assert case.candidate.args[-6:] == ("--hub", "{secret:SHELL_TOKEN}", *arguments[-4:-1], "{secret:PASSWORD_2}")
    with LocalEngine().provision(2, cpu=True) as allocation:
        training = Runner(allocation, CaseFolder(instep_home / "case")).train("candidate", case.reference)
    with training.printed(0) as log:
        assert str(arguments) in log.read_text()
    assert not leaking(instep_home)


def test_a_token_that_a_slurm_set_up_line_exports_is_known_to_each_case(tmp_path):
    engine = "engine: {kind: slurm, setup: ['export WANDB_API_KEY=LEAKED111aaa']}"
    (tmp_path / "suite.yaml").write_text(f"{engine}\ncases: [{{script: train.py, checks: [steps]}}]")
    [case] = load_suite("suite.yaml").cases
    assert [side.concealer.text("401 for LEAKED111aaa") for side in case.sides] == ["401 for ***"] * 2


def test_a_baseline_that_holds_secrets_still_gates_its_cases_and_loses_them_when_accepted(tmp_path):
    keys = ["LEAKED111aaa", "LEAKED222bbb"]
    old = {
        f"train[api-key={key}]": {"origin": {"command": f"train.py --api-key {key}", "ranks": place}}
        for place, key in enumerate(keys)
    }
    (tmp_path / "baseline.json").write_text(json.dumps({"instep": "baseline", "format": 1, "cases": old}))
    history = {"pattern": r"step (?P<step>\d+) val_accuracy (?P<val_accuracy>\S+)"}
    checks = {"accuracy": {"val_accuracy": {"min": 0.9}}}
    suite = suite_of(
        tmp_path,
        script="train.py",
        matrix={"--api-key": keys},
        baseline="baseline.json",
        history=history,
        checks=checks,
    )
    assert [BaselineSource.of(case.full).own.origin.ranks for case in suite.cases] == [0, 1]

    run = Run(suite.only(["train[api-key=***] #2"]), "abc123")
    [case] = run.suite.cases
    run.record(validate_case(run, case))
    assert main(["baseline", "accept", str(run.folder.root)]) == 0
    accepted = (tmp_path / "baseline.json").read_text()
    assert list(json.loads(accepted)["cases"]) == [case.name for case in suite.cases]
    assert "LEAKED" not in accepted


TESTS = """
import os, pytest
from instep.testing import assert_in_step

ARGS, ENV = ["--api-key", os.environ["ONE"], "--crash"], {"MY_TOKEN": os.environ["TWO"]}

@pytest.mark.parametrize("script", ["train.py", "absent.py"])
def test_steps(script):
    assert_in_step(script, ARGS, env=ENV, cpu=True)

@pytest.mark.ranks(2, process_group=False, cpu=True)
def test_ranks():
    print(token := os.environ["SHELL_TOKEN"])
    raise RuntimeError(f"401 for {token}")
"""


@pytest.mark.slow
def test_the_pytest_plugin_reports_no_secret(tmp_path, instep_home, monkeypatch):
    (tmp_path / "test_mine.py").write_text(TESTS)
    monkeypatch.setenv("ONE", "LEAKED111aaa")
    monkeypatch.setenv("TWO", "LEAKED222bbb")
    report = subprocess.run([sys.executable, "-m", "pytest", "test_mine.py"], capture_output=True, text=True).stdout
    assert "3 failed" in report and "401 for ***" in report and "401 for ['--api-key', '***'" in report
    assert "LEAKED" not in report
    assert not leaking(instep_home)
