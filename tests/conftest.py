import pytest


@pytest.fixture(autouse=True)
def instep_home(tmp_path_factory, monkeypatch):
    """Keeps every test's runs apart from the user's and from each other's."""
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("INSTEP_HOME", str(home))
    return home
