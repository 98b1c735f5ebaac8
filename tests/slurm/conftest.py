import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / ".ci/slurm"


@pytest.fixture(scope="session")
def cluster():
    if not shutil.which("slurmctld") or os.geteuid():
        pytest.skip("needs root, and Slurm: .ci/slurm install")
    with tempfile.TemporaryDirectory(prefix="slurm-") as folder:  # short, for its sockets' sake
        try:
            subprocess.run([SCRIPT, "start", folder], check=True, stdout=subprocess.DEVNULL)
            yield f"{folder}/slurm.conf"
        finally:
            subprocess.run([SCRIPT, "stop", folder], check=True)


@pytest.fixture
def slurm(cluster, monkeypatch):
    """Runs one of Slurm's commands on the tests' own cluster."""
    monkeypatch.setenv("SLURM_CONF", cluster)

    def run(*command):
        return subprocess.check_output(command, text=True).strip()

    yield run
    run("scancel", f"--user={os.getuid()}")
