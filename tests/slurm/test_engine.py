"""On a real Slurm with two nodes."""

import json
import subprocess
import sys
import time

import psutil
import pytest

from instep.errors import MachineError
from instep.launch.engines.slurm import SlurmEngine
from instep.launch.engines.slurm_options import SlurmOptions
from instep.launch.training import Runner
from instep.records.guarding import Guarding
from instep.records.setups import Setup
from instep.records.store import CaseFolder

pytestmark = pytest.mark.slow

SLEEPER = "import os, time; print(os.getpid()); time.sleep(900)"


def provision(ranks=2, require_gpus=False, **options):
    return SlurmEngine(SlurmOptions(**options)).provision(ranks, require_gpus=require_gpus)


def script(folder, code, ranks=2, **options):
    (folder / "train.py").write_text(code)
    return Setup(script=folder / "train.py", cwd=folder, ranks=ranks, timeout=600, **options)


def eventually(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return result


def sleepers(folder):
    pids = [int(text) for log in folder.rglob("rank-*.log") if (text := log.read_text())]
    return pids if len(pids) == 2 else None


def test_ranks_get_their_nodes_gpus_set_up_and_secrets(slurm, tmp_path, instep_home):
    tools = tmp_path / "modules"
    tools.mkdir()
    (tools / "nvidia-smi").write_text("#!/bin/sh\necho '0, GPU-a, Stand-in'; echo '1, GPU-b, Stand-in'")
    (tools / "nvidia-smi").chmod(0o755)
    names = ["SLURMD_NODENAME", "CUDA_VISIBLE_DEVICES", "LOCAL_RANK", "SLURM_PROCID", "SLURM_NTASKS", "LOADED"]
    code = f"""
import json, os, shutil
assert shutil.which("nvidia-smi") and os.environ["TOKEN"] == "2retnuh"[::-1]
print(json.dumps([os.environ[name] for name in {names}]))
"""
    options = {"setup": [f"export PATH={tools}:$PATH", "export LOADED=yes"], "sbatch": {"comment": "a b"}}
    with provision(3, require_gpus=True, gpus_per_node=2, account="team", **options) as allocation:
        assert allocation.devices.describe() == "GPUs with nccl (Stand-in)"
        assert slurm("squeue", "-h", "-o", "%a|%k|%D") == "team|a b|2"
        runner = Runner(allocation, CaseFolder(tmp_path / "case"))
        for _ in range(2):
            training = runner.train("candidate", script(tmp_path, code, 3, secrets={"TOKEN": "hunter2"}))
            assert training.ok, training.log
        assert not any(b"hunter2" in path.read_bytes() for path in instep_home.rglob("*") if path.is_file())
        with pytest.raises(MachineError, match="only on one node"):
            runner.train("command", Setup(command=("true",), cwd=tmp_path, ranks=3))
    assert [json.loads(training.files.log(rank).read_text()) for rank in range(3)] == [
        ["n1", "0,1", "0", "0", "3", "yes"],
        ["n1", "0,1", "1", "1", "3", "yes"],
        ["n2", "0", "0", "2", "3", "yes"],
    ]
    assert slurm("squeue", "-h") == "" and not list(instep_home.glob("slurm/*"))


def test_a_job_from_within_a_job_runs_and_takes_no_gpu_that_it_was_not_given(slurm, tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho '0, GPU-a, Stand-in'; echo '1, GPU-b, Stand-in'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    outer = {"SLURM_JOB_ID": "999", "SLURM_STEP_GPUS": "0,1", "SLURM_MEM_PER_CPU": "1", "SLURM_MEM_PER_NODE": "1"}
    for name, value in outer.items():
        monkeypatch.setenv(name, value)
    with provision(setup=[f"export PATH={tmp_path}:$PATH"]) as allocation:
        assert allocation.devices.kind == "cpu"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"partition": "nowhere"}, "Slurm refused the job: invalid partition specified: nowhere"),
        ({"gpus_per_node": 9}, "Slurm refused the job: .*Requested node configuration is not available"),
        ({"time": "2-0"}, r"never start job \d+: it is PENDING \(Partition\w+\)"),
        ({"sbatch": ["--begin=now+1hour"], "queue_timeout": 1}, r"still PENDING \(BeginTime\) after 1 s"),
        ({"setup": ["modul load cuda"]}, "(?s)ended as FAILED.*not found.*This set-up line failed: modul load cuda"),
        ({"require_gpus": True, "gpus_per_node": 1}, "the job has too few on n1, n2"),
    ],
)
def test_a_job_that_can_not_serve_is_reported_with_the_reason(slurm, options, words):
    with pytest.raises(MachineError, match=words) as raised, provision(**options):
        pass
    assert not raised.value.passing and slurm("squeue", "-h") == ""


def test_nodes_that_do_not_see_the_run_folder_are_reported(slurm, instep_home):
    def hide_the_folder(_):
        """While the job waits, its log's path is made one that the nodes can't open."""
        job = slurm("squeue", "-h", "-o", "%i")
        if job and "Held" in slurm("squeue", "-h", "-o", "%r"):
            (next(instep_home.glob("slurm/*")) / f"{job}_0_log.out").symlink_to("/not/mounted/here")
            slurm("scontrol", "release", job)

    engine = SlurmEngine(SlurmOptions(sbatch=["--hold"]), progress=hide_the_folder)
    with pytest.raises(MachineError, match=r"may not see .* Set INSTEP_HOME to a shared folder"), engine.provision(1):
        pass


@pytest.mark.parametrize(
    ("command", "words", "passing"),
    [
        ("scancel {job}", "ended as CANCELLED", False),
        ("sbatch -p urgent -N 2 --exclusive -o /dev/null --wrap true", "ended as PREEMPTED", True),
        ("scontrol update node=n2 state=down reason=test", "ended as NODE_FAIL", True),
        (
            "scontrol update job={job} EndTime=now+1",
            r"ended as TIMEOUT \(TimeLimit\).*Raise the engine's `time`",
            False,
        ),
    ],
    ids=["cancelled", "preempted", "node lost", "out of time"],
)
def test_a_job_that_slurm_ends_is_no_fault_of_the_script(slurm, tmp_path, command, words, passing):
    with pytest.raises(MachineError, match=words) as raised, provision(nodes=2) as allocation:  # noqa: SIM117
        with Runner(allocation, CaseFolder(tmp_path)).start("candidate", script(tmp_path, SLEEPER)) as running:
            pids = eventually(lambda: sleepers(tmp_path))
            slurm(*command.format(job=allocation.job.id).split())
            running.wait()
    if "down" in command:
        subprocess.run(["scontrol", "update", "node=n2", "state=resume"])  # it may have come back by itself
    assert raised.value.passing == passing
    eventually(
        lambda: not any(map(psutil.pid_exists, pids)) and slurm("sinfo", "-hp", "gpu", "-o", "%D %t") == "2 idle"
    )


@pytest.mark.parametrize("queued", [False, True])
def test_sigkill_leaves_no_job_and_no_rank(slurm, tmp_path, instep_home, queued):
    (tmp_path / "train.py").write_text(SLEEPER)
    code = f"""
from pathlib import Path
from instep.launch.engines.slurm import SlurmEngine, SlurmOptions
from instep.launch.training import Runner, CaseFolder, Setup
with SlurmEngine(SlurmOptions(nodes=2, sbatch={["--hold"] * queued})).provision(2) as allocation:
    setup = Setup(script=Path("train.py"), cwd=Path.cwd(), ranks=2)
    Runner(allocation, CaseFolder(Path.cwd())).train("candidate", setup)
"""
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path) as instep:
        try:
            eventually(lambda: slurm("squeue", "-h"))
            pids = [] if queued else eventually(lambda: sleepers(tmp_path))
        finally:
            instep.kill()
    eventually(lambda: not slurm("squeue", "-h") and not any(map(psutil.pid_exists, pids)))
    eventually(lambda: not list(instep_home.glob("slurm/*")))


@pytest.mark.parametrize(("nodes", "guard"), [(1, "mount"), (2, "landlock")])
def test_the_nodes_guard_the_users_files(slurm, tmp_path, nodes, guard):
    (tmp_path / "model").write_text("mine")
    code = "import ctypes, os; ctypes.CDLL(None).creat(b'model', 0o644); assert not os.system('echo junk > model')"
    with provision(nodes=nodes, cpu=True) as allocation:
        training = Runner(allocation, CaseFolder(tmp_path / "case")).train("candidate", script(tmp_path, code))
    assert training.ok and Guarding.read(training.files).guard == guard
    assert (tmp_path / "model").read_text() == "mine"
    assert training.files.as_written(tmp_path / "model").read_text() == "junk\n"
