"""On a real Slurm with two nodes."""

import json
import shutil
import subprocess
import sys
import time
from dataclasses import replace

import gpu_kit
import psutil
import pytest
from suite_kit import processes_with

from instep.errors import MachineError
from instep.launch.engines.slurm import SlurmEngine
from instep.launch.engines.slurm_options import SlurmOptions
from instep.launch.training import Runner
from instep.records.containers import Container
from instep.records.guarding import Guarding
from instep.records.setups import Setup
from instep.records.store import CaseFolder
from instep.render.steps.result import as_result
from instep.stepcheck.driver import check_steps

pytestmark = pytest.mark.slow

SLEEPER = "import os, time; print(os.getpid()); time.sleep(900)"
PYXIS = """#!/bin/bash
[ "$1" = --help ] && echo --container-image && exit
for word; do
  case $word in --container-*|--no-container-*) echo "$word" >> {log} ;; *) rest+=("$word") ;; esac
done
exec {srun} "${{rest[@]}}"
"""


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
    gpu_kit.write_driver(tools, 2)
    gpu_kit.write_torch(tools, names=["Stand-in"] * 2)
    names = ["SLURMD_NODENAME", "CUDA_VISIBLE_DEVICES", "LOCAL_RANK", "SLURM_PROCID", "SLURM_NTASKS", "LOADED"]
    code = f"""
import json, os, shutil
assert shutil.which("nvidia-smi") and os.environ["TOKEN"] == "2retnuh"[::-1]
print(json.dumps([os.environ[name] for name in {names}]))
"""
    options = {
        "setup": [f"export PATH={tools}:$PATH PYTHONPATH={tools}", "export LOADED=yes"],
        "sbatch": {"comment": "a b"},
    }
    with provision(3, require_gpus=True, gpus_per_node=2, account="team", **options) as allocation:
        assert allocation.devices.describe() == "GPUs with nccl (Stand-in)"
        assert slurm("squeue", "-h", "-o", "%a|%k|%D") == "team|a b|2"
        runner = Runner(allocation, CaseFolder(tmp_path / "case"))
        for _ in range(2):
            training = runner.train("candidate", script(tmp_path, code, 3, secrets={"TOKEN": "hunter2"}))
            assert training.ok, training.log
        assert not any(b"hunter2" in path.read_bytes() for path in instep_home.rglob("*") if path.is_file())
        with pytest.raises(MachineError, match=r"runs on one node.*--node-rank"):
            runner.train("command", Setup(command=("true",), cwd=tmp_path, ranks=3))
    assert [json.loads(training.files.log(rank).read_text()) for rank in range(3)] == [
        ["n1", "0,1", "0", "0", "3", "yes"],
        ["n1", "0,1", "1", "1", "3", "yes"],
        ["n2", "0", "0", "2", "3", "yes"],
    ]
    assert slurm("squeue", "-h") == "" and not list(instep_home.glob("slurm/*"))


def test_a_job_from_within_a_job_runs_and_takes_no_gpu_that_it_was_not_given(slurm, tmp_path, monkeypatch):
    gpu_kit.write_driver(tmp_path, 2)
    gpu_kit.write_torch(tmp_path, names=["Stand-in"] * 2)
    outer = {"SLURM_JOB_ID": "999", "SLURM_STEP_GPUS": "0,1", "SLURM_MEM_PER_CPU": "1", "SLURM_MEM_PER_NODE": "1"}
    for name, value in outer.items():
        monkeypatch.setenv(name, value)
    with provision(setup=[f"export PATH={tmp_path}:$PATH PYTHONPATH={tmp_path}"]) as allocation:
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


def test_a_command_that_is_told_of_its_nodes_runs_on_each(slurm, tmp_path):
    fields = "{node_rank} {nodes} {ranks_per_node} {ranks} {master_addr}"
    line = f"echo $SLURMD_NODENAME {fields}; exit $(({{node_rank}} * $1))"
    with provision(3, nodes=2, cpu=True) as allocation:
        runner = Runner(allocation, CaseFolder(tmp_path / "case"))
        well, badly = (
            runner.train("candidate", Setup(command=("sh", "-c", line, "sh", code), cwd=tmp_path, ranks=3))
            for code in "07"
        )
    assert [well.files.log(node).read_text() for node in (0, 1)] == ["n1 0 2 2 3 127.0.0.1\n", "n2 1 2 1 3 127.0.0.1\n"]
    assert badly.message.startswith("The command on node 1 died first, with exit status 7")


def test_the_step_check_follows_torchrun_across_nodes(slurm, tmp_path):
    place = "--nnodes {nodes} --node-rank {node_rank} --master-addr {master_addr} --master-port {port}"
    command = ("torchrun", *place.split(), "--nproc-per-node", "8", str(gpu_kit.SCRIPT), "--bypass")
    candidate = Setup(command=command, cwd=tmp_path, ranks=3, timeout=600)
    with provision(3, nodes=2, cpu=True) as allocation:
        runner = Runner(allocation, CaseFolder(tmp_path / "case"))
        result = as_result(check_steps(runner, candidate, replace(candidate, ranks=1), steps=3))
    assert (result.findings[0].cause, result.findings[0].ranks) == ("gradients-not-synced", [0, 1, 2]), result


def test_each_node_runs_its_ranks_in_a_container(slurm, tmp_path, image):
    container = Container(str(image), options=("--userns",))
    candidate = Setup(script=gpu_kit.SCRIPT, args=("--saves",), cwd=tmp_path, ranks=2, container=container, timeout=600)
    with provision(nodes=2, cpu=True) as allocation:
        runner = Runner(allocation, CaseFolder(tmp_path / "case"))
        result = as_result(check_steps(runner, candidate, replace(candidate, ranks=1), steps=3))
    assert result.verdict == "pass", result
    assert runner.started[-1].files.traces()[-1].header.versions["torch"].startswith("2.4")
    assert not list(tmp_path.glob("*.pt")) and not processes_with(gpu_kit.SCRIPT)


def test_pyxis_gets_a_step_on_the_same_node_and_the_job_through_its_input(slurm, tmp_path):
    """With the real srun, behind a stand-in that takes Pyxis' options away."""
    (tmp_path / "srun").write_text(PYXIS.format(srun=shutil.which("srun"), log=tmp_path / "asked"))
    (tmp_path / "srun").chmod(0o755)
    code = "import os; print(os.environ['SLURMD_NODENAME'], os.environ['SLURM_PROCID'], os.environ['TOKEN'][::-1])"
    setup = script(tmp_path, code, container=Container("nvcr.io#team/train"), python=sys.executable)
    with provision(nodes=2, cpu=True, setup=[f"export PATH={tmp_path}:$PATH"]) as allocation:
        runner = Runner(allocation, CaseFolder(tmp_path / "case"))
        training = runner.train("candidate", replace(setup, secrets={"TOKEN": "hunter2"}))
        assert len(slurm("squeue", "-hs", "-o", "%i").split()) == 2  # the batch script and the nodes' own step
    assert [training.files.log(rank).read_text() for rank in (0, 1)] == ["n1 0 2retnuh\n", "n2 1 2retnuh\n"]
    asked = (tmp_path / "asked").read_text()
    assert "--container-image=nvcr.io#team/train" in asked and f"{tmp_path}:{tmp_path}" in asked
