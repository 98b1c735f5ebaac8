"""`instep watch` around a job of Slurm's on two nodes."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from instep.launch.engines.local import free_port

JOB = Path(__file__).parents[1] / "watch" / "job.py"


@pytest.mark.slow
def test_a_late_fault_is_found_across_the_nodes_of_an_srun(slurm, tmp_path):
    place = f"RANK=$SLURM_PROCID WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT={free_port()} OMP_NUM_THREADS=1"
    srun = ["srun", "--nodes=2", "--ntasks=2", "sh", "-c", f'{place} exec "$@"', "rank", sys.executable, JOB, "bypass"]
    watch = [sys.executable, "-m", "instep", "watch", "--every=5", "--json=result.json", "--"]
    assert subprocess.run([*watch, *srun], cwd=tmp_path, timeout=300).returncode == 1
    result = json.loads((tmp_path / "result.json").read_text())
    assert [(each["cause"], each["step"]) for each in result["findings"]] == [("gradients-not-synced", 35)]
    assert result["job_status"] == 0
