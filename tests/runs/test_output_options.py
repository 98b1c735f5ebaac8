"""No output option replaces a file that isn't an earlier output of its kind."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from runs_kit import files_in, finished_run, project

from instep.cli import COMMANDS, main
from instep.cli.results import deliver
from instep.records.results import CheckResult, Result, Verdict
from instep.render.junit import as_junit
from instep.runs import output_kinds
from instep.runs.destinations import Destinations

COMPARE = "compare a.csv b.csv --rtol 0 --json {}"
QUICK = {
    COMPARE: "result",
    "trend suite.yaml --json {} --html /dev/null": "result",
    "trend suite.yaml --metric throughput --html {}": "trends",
    "baseline accept latest --output {}": "baseline",
    "baseline export latest --throughput {}": "throughput",
    "baseline export latest --inference {}": "throughput",
    "baseline export latest --curves {}": "curves",
    "init --output {} train.py": "suite",
}
TRAINING = {
    "check --json {} train.py": "result",
    "check --junit {} train.py": "junit",
    "check --html {} train.py": "report",
    "bisect --good HEAD --json {} train.py": "result",
    "bisect --good HEAD --junit {} train.py": "junit",
    "bisect --good HEAD --html {} train.py": "report",
    "watch --json {} -- true": "result",
    "run suite.yaml --json {}": "result",
    "run suite.yaml --junit {}": "junit",
    "run suite.yaml --html {}": "report",
}
FOREIGN = {
    "model.py": "import torch\n",
    "config.json": '{"format": 1, "verdict": "pass", "metric_keys": [], "note": "checks, findings"}',
    "pytest.xml": '<?xml version="1.0" encoding="utf-8"?><testsuites name="pytest tests"></testsuites>',
    "index.html": "<!doctype html><title>PASS: my page</title>",
    "weights.bin": "\0\1\2",
    "deep.json": '{"a":' * 100_000,
}


def instep(command, path):
    return main(command.format(path).split())


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(project(tmp_path))
    monkeypatch.setattr("instep.render.trends.plots_of", lambda check: [])  # they take most of a second
    for name in ("a.csv", "b.csv"):
        Path(name).write_text("step,loss\n0,2\n1,1\n")
    return finished_run(tmp_path)


def test_these_are_all_the_output_options(capsys):
    found = set()
    for command in [*(set(COMMANDS) - {"baseline"}), "baseline accept", "baseline export"]:
        with pytest.raises(SystemExit):
            main([*command.split(), "--help"])
        found |= {(command.split()[0], option) for option in re.findall(r"(--[\w-]+) FILE", capsys.readouterr().out)}
    assert found == {(command.split()[0], re.search(r"(\S+) {}", command)[1]) for command in QUICK | TRAINING}


@pytest.mark.parametrize("command", QUICK | TRAINING)
def test_nothing_else_is_replaced_and_nothing_starts(command, tmp_path, instep_home, capsys):
    for name, text in FOREIGN.items():
        Path(name).write_text(text)
    others = {kind: other for other, kind in QUICK.items() if kind != (QUICK | TRAINING)[command]}
    for kind, other in others.items():
        assert instep(other, kind) == 0
    Path("link").symlink_to("model.py")
    Path("loop").symlink_to("loop")
    Path("folder").mkdir()
    before = files_in(tmp_path), files_in(instep_home)
    for path in (*FOREIGN, *others, "link", "loop", "folder", "train.py", "suite.yaml", "a.csv/x", "~nosuchuser/x"):
        assert instep(command, path) == 2, path
        assert path in capsys.readouterr().err
    assert (files_in(tmp_path), files_in(instep_home)) == before


@pytest.mark.parametrize("command", QUICK)
def test_an_empty_file_is_filled_and_an_earlier_output_replaced(command):
    Path("made").touch(mode=0o600)
    Path("link").symlink_to("made")
    assert instep(command, "link") == 0
    first = Path("made").stat()
    assert (first.st_size > 0, first.st_mode & 0o777, Path("link").is_symlink()) == (True, 0o600, True)
    replaces = QUICK[command] != "suite"
    assert instep(command, "link") == (0 if replaces else 2)
    assert (Path("made").stat().st_ino != first.st_ino) == replaces


def test_a_runs_reports_are_known_again_as_are_those_of_the_first_release():
    from instep.cases.run import Run
    from instep.render.html import as_html
    from instep.suite.load import load_suite

    result = Run(load_suite("suite.yaml"), "m").result()
    Path("junit.xml").write_bytes(as_junit(result, Path.cwd()))
    Path("report.html").write_text(as_html(result))
    (stored,) = (Path(__file__).parents[1] / "compatibility" / "stored" / "home").glob("runs/*/*")
    kinds = [output_kinds.JUNIT, output_kinds.REPORT, output_kinds.RESULT, output_kinds.TRENDS]
    paths = [Path("junit.xml"), Path("report.html"), stored / "junit.xml", stored / "result.json"]
    known = [[kind for kind in kinds if kind.recognises(path)] for path in paths]
    assert known == [[kinds[0]], [kinds[1]], [kinds[0]], [kinds[2]]]


@pytest.mark.parametrize(
    ("command", "problem"),
    [
        ("run suite.yaml --json out --junit ./out", "is also where --json writes"),
        ("run suite.yaml --json out --html link", "is also where --json writes"),
        ("run suite.yaml --json empty --html hard", "is also where --json writes"),
        ("run suite.yaml --json out --html out/report.html", "the other's folder"),
        ("baseline export latest --throughput out --inference link", "is also where --throughput writes"),
        ("run suite.yaml --json baseline.json", "one of this command's inputs"),
        ("check --json empty empty", "one of this command's inputs"),
        (COMPARE.replace("{}", "{.result}"), "part of a stored run"),
    ],
)
def test_one_file_has_one_use(here, command, problem, capsys):
    Path("link").symlink_to("out")
    Path("empty").touch()
    Path("hard").hardlink_to("empty")
    assert instep(command, here) == 2
    assert problem in capsys.readouterr().err


@pytest.mark.parametrize(("verdict", "exit_code"), [("pass", 4), ("fail", 1)])
def test_a_file_that_appears_during_the_work_is_left_alone(verdict, exit_code, capsys):
    destinations = Destinations({"--json": (Path("out"), output_kinds.RESULT)})
    Path("out").write_text("mine")
    result = Result(checks=[CheckResult(check="steps", verdict=Verdict(verdict), summary="So.")])
    assert (deliver(result, destinations), Path("out").read_text()) == (exit_code, "mine")
    assert "out exists already" in capsys.readouterr().err


def test_pipes_are_written_into():
    os.mkfifo("fifo")
    named, (unnamed, writing) = os.open("fifo", os.O_RDONLY | os.O_NONBLOCK), os.pipe()
    for path, reading in (("fifo", named), (f"/dev/fd/{writing}", unnamed)):
        assert instep(COMPARE, path) == 0
        assert json.loads(os.read(reading, 1 << 16))["verdict"] == "pass"
    assert Path("fifo").is_fifo()
    for descriptor in (named, unnamed, writing):
        os.close(descriptor)


def test_stdout_gets_the_output_alone_and_a_log_behind_it_is_kept():
    Path("log").write_text("earlier\n")
    Path("stdout").symlink_to("/dev/stdout")
    with Path("log").open("a") as log:
        command = [sys.executable, "-m", "instep", *COMPARE.format("stdout").split()]
        done = subprocess.run(command, stdout=log, stderr=subprocess.PIPE, check=True)
    earlier, _, result = Path("log").read_text().partition("\n")
    assert (earlier, json.loads(result)["verdict"], b"PASS" in done.stderr) == ("earlier", "pass", True)
