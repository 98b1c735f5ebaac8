"""What instep keeps is for its user alone."""

import os

import pytest

from instep.runs.store import create_run

OLD_RUN = "runs/nightly/20250101-020000-abc123"


@pytest.fixture(autouse=True)
def generous_umask():
    before = os.umask(0)
    yield
    os.umask(before)


def open_to_others(home):
    """What another user can get at."""
    found = [home] * bool(home.stat().st_mode & 0o077)
    return (
        found + [path for entry in home.iterdir() for path in open_to_others(entry)]
        if found and home.is_dir()
        else found
    )


def home_with(folder, monkeypatch, *files):
    monkeypatch.setenv("INSTEP_HOME", str(folder))
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return folder


@pytest.mark.parametrize("earlier", [[], [f"{OLD_RUN}/result.json", "logs/server.log", "machine.lock"]])
def test_a_home_that_is_new_or_all_insteps_is_closed(tmp_path, monkeypatch, earlier):
    home = home_with(tmp_path / "deep/home", monkeypatch, *earlier)
    assert create_run("check").root.stat().st_mode & 0o777 == 0o700
    assert open_to_others(home) == []


def test_in_a_folder_with_other_things_only_insteps_are_closed(tmp_path, monkeypatch):
    theirs = ["train.py", "runs/experiment/events.out", "logs/train.log"]
    ours = [f"{OLD_RUN}/result.json", "runs/nightly/trends.html", "logs/worker.log", "accept.lock"]
    home = home_with(tmp_path / "project", monkeypatch, *theirs, *ours)
    create_run("check")
    left = {path.relative_to(home).as_posix() for path in open_to_others(home)}
    assert left == {".", "runs", "runs/experiment", "logs", *theirs}
