"""The Python that trains, where none is named."""

import sys

import pytest

from instep.launch.software import interpreter
from instep.records.setups import Setup


@pytest.fixture(params=["VIRTUAL_ENV", "CONDA_PREFIX"])
def active(request, tmp_path, monkeypatch):
    for name in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(request.param, str(tmp_path))
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/python").touch()
    return tmp_path / "bin/python"


def test_it_is_insteps_own_if_that_has_a_framework(active, tmp_path):
    assert interpreter(Setup(ranks=1, cwd=tmp_path)) == sys.executable


def test_it_is_the_active_environments_where_instep_is_installed_apart(active, tmp_path, monkeypatch):
    monkeypatch.setattr("instep.launch.software.find_spec", lambda name: None)
    assert interpreter(Setup(ranks=1, cwd=tmp_path)) == str(active)
    assert interpreter(Setup(ranks=1, cwd=tmp_path, python="other/python")) == str(tmp_path / "other/python")
    active.unlink()
    assert interpreter(Setup(ranks=1, cwd=tmp_path)) == sys.executable
