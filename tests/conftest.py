import os

import pytest

# Where these tests run under GitHub Actions, their planted faults must not reach that job's summary or annotations.
for name in ("GITHUB_ACTIONS", "GITHUB_STEP_SUMMARY", "GITHUB_WORKSPACE"):
    os.environ.pop(name, None)


@pytest.fixture(autouse=True)
def instep_home(tmp_path_factory, monkeypatch):
    """Keeps every test's runs apart from the user's and from each other's."""
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("INSTEP_HOME", str(home))
    return home
