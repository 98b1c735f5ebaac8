import os
import shutil

import image_kit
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


@pytest.fixture(scope="session")
def image(tmp_path_factory):
    """A folder that Apptainer and Podman take for an image."""
    if not shutil.which("apptainer"):
        pytest.skip("needs Apptainer")
    yield (root := image_kit.build(tmp_path_factory.mktemp("image")))
    shutil.rmtree(root, ignore_errors=True)
