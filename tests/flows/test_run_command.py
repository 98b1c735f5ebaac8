"""`instep run` as users type it, with no server set up."""

import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import zipfile
from contextlib import closing
from pathlib import Path
from xml.etree import ElementTree

import psutil
import pytest
from suite_kit import gone, processes_with, quick, until, write_suite

from instep.cli import main

CHECKOUT = Path(__file__).parents[2]
INSTEP = [sys.executable, "-m", "instep"]


@pytest.fixture(scope="module")
def prefect_home(tmp_path_factory):
    return tmp_path_factory.mktemp("prefect")


@pytest.fixture(autouse=True)
def no_server(prefect_home, monkeypatch):
    monkeypatch.setenv("PREFECT_HOME", str(prefect_home))
    monkeypatch.delenv("PREFECT_API_URL", raising=False)


@pytest.mark.parametrize(
    ("case", "options", "message"),
    [
        ("script: absent.py, checks: [steps]", [], "absent.py does not exist"),
        ("script: train.py, python: old/python, checks: [steps]", [], "old/python does not exist"),
        ("script: train.py, chekcs: [steps]", [], "line 3: the case has no key `chekcs`. Did you mean `checks`?"),
        ("script: train.py, checks: [steps]", ["--case", "trian"], "Did you mean `train`?"),
        ("script: train.py, checks: [steps]", ["--json", "suite.yaml"], "is not a result of instep"),
        ("script: train.py, checks: [steps]", ["--json", "train.py/x"], "is not a writable folder"),
    ],
)
def test_wrong_input_exits_2_before_anything_starts(tmp_path, instep_home, monkeypatch, capsys, case, options, message):
    monkeypatch.chdir(tmp_path)
    assert main(["run", str(write_suite(tmp_path, case)), *options]) == 2
    assert message in capsys.readouterr().err
    assert not list(instep_home.iterdir())


def test_a_missing_suite_names_the_ready_ones(capsys):
    assert main(["run", "no-such-suite"]) == 2
    assert "or a ready suite: demo" in capsys.readouterr().err


@pytest.mark.slow
def test_every_case_is_run_and_published_before_the_flow_ends_in_its_verdict(tmp_path, prefect_home):
    cases = [quick("crash", "crash"), quick("hang", "hang", more="timeout: 1"), quick("{odd} ü", 0.95)]
    cases[0] = cases[0].replace("checks: {", "checks: {reload: {}, ")
    write_suite(tmp_path, *cases, top="name: mixed\nnotify: slack-webhook/absent")
    options = ["--json", "out/result.json", "--junit", "junit.xml", "--html", "report.html", "--check", "accuracy"]
    env = os.environ | {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": str(tmp_path / "summary.md")}
    command = [*INSTEP, "run", "suite.yaml", *options]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 4, done.stderr
    assert "Traceback" not in done.stderr
    assert all(words in done.stdout for words in ("RuntimeError", "timeout of 1 s", "no block slack-webhook/absent"))
    tally, *annotations = done.stdout.splitlines()[-3:]
    assert tally == "ERROR  3 checks: 2 broke, 1 passed; 1 more left out"
    assert all(line.startswith("::error file=quick.py,") for line in annotations)
    assert "Left out of this run: reload of crash." in (tmp_path / "summary.md").read_text()
    result = json.loads((tmp_path / "out/result.json").read_text())
    assert [check["verdict"] for check in result["checks"]] == ["error", "error", "pass"]
    assert ElementTree.parse(tmp_path / "junit.xml").getroot().get("errors") == "2"
    assert float(ElementTree.parse(tmp_path / "junit.xml").find("testsuite[@name='hang']/testcase").get("time")) >= 1
    assert "RuntimeError" in (tmp_path / "report.html").read_text()
    with closing(sqlite3.connect(prefect_home / "prefect.db")) as stored:

        def read(columns, table, key="flow_run_id"):
            return stored.execute(f"select {columns} from {table} where {key} = ?", [result["flow_run"]]).fetchall()

        assert read("state_type, state_name", "flow_run", "id") == [("FAILED", "Error")]
        tasks = dict(read("name, state_name", "task_run"))
        phases = ["provision devices", "train candidate", "collect histories", "check accuracy", "publish"]
        assert [tasks[f"{{odd}} ü: {phase}"] for phase in phases] == ["Completed"] * 5
        assert (tasks["crash: train candidate"], tasks["crash: check accuracy"]) == ("Failed", "Error")
        assert sorted(kind for (kind,) in read("type", "artifact")) == ["markdown"] * 4 + ["table"]


@pytest.mark.parametrize(
    "number",
    [pytest.param(signal.SIGKILL, marks=pytest.mark.slow), pytest.param(signal.SIGINT, marks=pytest.mark.exhaustive)],
)
def test_neither_a_training_nor_the_server_outlives_instep(tmp_path, number):
    path = write_suite(tmp_path, quick("stuck", "hang", tmp_path))
    with subprocess.Popen([*INSTEP, "run", path], stderr=subprocess.PIPE, text=True) as instep:
        try:
            until(lambda: len(processes_with(tmp_path)) == 2 or instep.poll() is not None)
            descendants = psutil.Process(instep.pid).children(recursive=True)
        finally:
            instep.send_signal(number)
        assert "Traceback" not in instep.communicate(timeout=120)[1]
    assert instep.returncode == (130 if number == signal.SIGINT else -number)
    assert len(descendants) >= 5
    until(lambda: gone(descendants), 60)


@pytest.mark.slow
def test_a_run_ends_at_once_with_its_server(tmp_path):
    path = write_suite(tmp_path, quick("stuck", "hang", tmp_path))
    with subprocess.Popen([*INSTEP, "run", path], stderr=subprocess.PIPE, text=True) as instep:
        until(lambda: len(processes_with(tmp_path)) == 2 or instep.poll() is not None)
        descendants = psutil.Process(instep.pid).children(recursive=True)
        next(each for each in descendants if each.cmdline()[-1].endswith("lifeline.py")).kill()
        assert "Prefect's server stopped" in instep.communicate(timeout=120)[1]
    assert instep.returncode == 4
    until(lambda: gone(descendants), 60)


@pytest.mark.exhaustive
def test_init_writes_a_suite_that_passes(tmp_path):
    write_suite(tmp_path).unlink()
    subprocess.run([*INSTEP, "init", "train.py", "--lr", "1e-2"], cwd=tmp_path, check=True)
    subprocess.run([*INSTEP, "run", "suite.yaml"], cwd=tmp_path, check=True)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from a copy, so that nothing of an earlier build can stand in for what the wheel lacks."""
    copy = tmp_path_factory.mktemp("checkout")
    for name in ("src", "flows", "tasks", "configs", "deployments"):
        shutil.copytree(
            CHECKOUT / name, copy / name, symlinks=True, ignore=shutil.ignore_patterns("*.egg-info", "*.pyc")
        )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(CHECKOUT / name, copy)
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation"], cwd=copy, check=True)
    with zipfile.ZipFile(next(copy.glob("dist/*.whl"))) as archive:
        archive.extractall(copy / "installed")
    return copy


@pytest.mark.slow
def test_the_wheel_holds_every_file_of_the_package(wheel):
    def files(root):
        return {
            os.path.relpath(Path(top, name), root)
            for top, _, names in os.walk(root, followlinks=True)
            for name in names
        }

    assert files(wheel / "installed/instep") == files(wheel / "src/instep")


@pytest.mark.exhaustive
def test_the_demo_passes_from_the_wheel_outside_the_checkout(wheel, tmp_path):
    env = os.environ | {"PYTHONPATH": str(wheel / "installed")}
    subprocess.run([*INSTEP, "run", "demo", "--json", "result.json"], cwd=tmp_path, env=env, check=True)
    assert json.loads((tmp_path / "result.json").read_text())["suite_file"].startswith(str(wheel / "installed"))
