"""Projects that share an INSTEP_HOME and a suite's name share no runs."""

import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from runs_kit import files_in, finished_run, project

from instep.cases.run import Run
from instep.cli import main
from instep.runs import past
from instep.runs.trends import load_trends
from instep.suite.load import load_suite


def git(folder, *words):
    identity = ["-c", "user.name=A", "-c", "user.email=a@example.org", "-c", "commit.gpgsign=false"]
    subprocess.run(["git", *identity, *map(str, words)], cwd=folder, check=True, capture_output=True)


def in_git(folder, origin=None):
    git(folder, "init")
    git(folder, "add", ".")
    git(folder, "commit", "-m", str(origin))
    if origin:
        git(folder, "remote", "add", "origin", origin)
    return folder


def runs(suite):
    return past.runs_of(load_suite(suite).owner)


def accepted(folder):
    (case,) = json.loads((folder / "baseline.json").read_text())["cases"].values()
    return case["origin"]["run"]


@pytest.fixture(params=[True, False], ids=["stored today", "stored by 0.1.0"])
def two(request, tmp_path, monkeypatch):
    """Our project as the working folder, and another that ran later."""
    made = []
    for name, throughput in (("ours", 100), ("theirs", 700)):
        monkeypatch.chdir(folder := project(tmp_path / name / "vision"))
        made += [folder, finished_run(folder, throughput, with_owner=request.param)]
    monkeypatch.chdir(made[0])
    return made


@pytest.mark.parametrize("given", ["suite.yaml", ".", "latest", "vision", "2026"])
def test_accepting_takes_our_run_into_our_file(two, given):
    ours, run, theirs, _ = two
    assert main(["baseline", "accept", given]) == 0
    assert (accepted(ours), (theirs / "baseline.json").exists()) == (run.id, False)


@pytest.mark.parametrize(
    "command",
    [
        "baseline accept latest",
        "baseline accept vision",
        "baseline accept suite.yaml",
        "trend vision",
        "trend suite.yaml",
    ],
)
def test_a_project_without_runs_gets_no_others(two, tmp_path, command):
    shutil.rmtree(two[1].root)
    before = files_in(tmp_path)
    assert main(command.split()) == 2
    assert files_in(tmp_path) == before


def test_a_run_named_by_its_id_goes_into_its_own_project(two):
    ours, _, theirs, run = two
    assert main(["baseline", "accept", run.id]) == 0
    assert (accepted(theirs), (ours / "baseline.json").exists()) == (run.id, False)


def test_trends_retries_the_last_run_and_pruning_keep_to_the_project(two):
    ours, our_run, _, their_run = two
    suite, theirs = load_suite(ours), files_in(their_run.root)
    assert [trend.values for trend in load_trends(suite.owner)] == [[100], [300]]
    assert Run(suite, our_run.id.rpartition("-")[2], 2).folder == our_run
    tonight = Run(suite, their_run.id.rpartition("-")[2], 2)
    assert tonight.folder != their_run
    assert past.last_verdicts(suite.owner, ["net0"], before=finished_run(ours))["net0"]["run"] == our_run.id
    assert our_run.id in past.prune(suite.owner, keep=0)
    assert files_in(their_run.root) == theirs


def test_a_ready_suites_runs_belong_to_the_folder_they_were_started_in(tmp_path, monkeypatch):
    made = {}
    for folder in (project(tmp_path / "demo"), project(tmp_path / "other")):
        monkeypatch.chdir(folder)
        made[folder] = finished_run("demo")
    own = finished_run(tmp_path / "demo")
    for folder, run in made.items():
        monkeypatch.chdir(folder)
        assert runs("demo") == [run]
    assert runs(tmp_path / "demo") == [own]


def test_a_workers_throwaway_folders_count_as_one_project(tmp_path, monkeypatch):
    made = []
    for _ in range(2):
        with tempfile.TemporaryDirectory(suffix="prefect") as folder:  # as Prefect's process worker makes it
            monkeypatch.chdir(folder)
            made.insert(0, finished_run("demo"))
            assert runs("demo") == made
            monkeypatch.chdir(tmp_path)
    assert runs("demo") == []


def test_latest_reaches_a_suite_that_was_run_from_here_unless_there_are_several(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run = finished_run(project(tmp_path / "ci"))
    assert (main(["baseline", "accept", "latest"]), accepted(tmp_path / "ci")) == (0, run.id)
    finished_run(project(tmp_path / "other"))
    assert main(["baseline", "accept", "latest"]) == 2
    assert "several projects" in capsys.readouterr().err


@pytest.mark.parametrize("origin", [None, "https://job:one@example.org/team/vision.git"])
def test_a_copy_starts_afresh_and_inherits_once_the_first_is_gone(tmp_path, monkeypatch, origin):
    first, second = tmp_path / "first", tmp_path / "second"
    project(first / "ci")
    run = finished_run(in_git(first, origin) / "ci")
    git(tmp_path, "clone", first, second)
    if origin:
        git(second, "remote", "set-url", "origin", origin.replace("one", "two"))
    assert "example.org" not in run.owner.read_text()
    assert runs(second / "ci") == []
    shutil.rmtree(first)
    monkeypatch.chdir(second)
    assert runs(second / "ci") == [run]
    assert (main(["baseline", "accept", "latest"]), accepted(second / "ci"), first.exists()) == (0, run.id, False)


def test_another_repository_inherits_nothing_even_in_the_same_folder(tmp_path):
    folder = tmp_path / "workspace"
    finished_run(in_git(project(folder), "https://example.org/vision"))
    shutil.copytree(folder, sibling := tmp_path / "from-one-template" / "workspace")
    git(sibling, "remote", "set-url", "origin", "https://example.org/speech")
    shutil.rmtree(folder)
    assert runs(sibling) == []
    assert runs(in_git(project(folder), "https://example.org/text")) == []


def test_a_moved_folder_without_git_leaves_its_runs_to_be_named(tmp_path, monkeypatch, capsys):
    run = finished_run(project(tmp_path / "old" / "vision"))
    monkeypatch.chdir((tmp_path / "old").rename(tmp_path / "new") / "vision")
    assert (runs("."), main(["baseline", "accept", run.id]), (tmp_path / "old").exists()) == ([], 2, False)
    assert "--output" in capsys.readouterr().err
    assert (main(["baseline", "accept", run.id, "--output", "baseline.json"]), accepted(Path())) == (0, run.id)
