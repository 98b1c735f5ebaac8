"""`stored/` is a project and its INSTEP_HOME as instep 0.1.0 left them after `instep run` and `baseline accept`.

Logs, the HTML report and all trainings but one are left out, and paths begin with /stored. Never write these files
anew: they stand for what users already have.
"""

import shutil
from pathlib import Path

import pytest

STORED = Path(__file__).parent / "stored"


@pytest.fixture
def project(tmp_path, instep_home, monkeypatch):
    """The stored project as the working folder, with its run in this test's INSTEP_HOME."""
    folder = shutil.copytree(STORED / "project", tmp_path / "project")
    shutil.copytree(STORED / "home", instep_home, dirs_exist_ok=True)
    for path in instep_home.rglob("*.json"):
        text = path.read_text().replace("/stored/project", str(folder))
        path.write_text(text.replace("/stored/home", str(instep_home)))
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def stored_run(project, instep_home):
    (run,) = (instep_home / "runs" / "nightly").iterdir()
    return run
