import signal
import subprocess
import sys
import time

import psutil
import pytest

from instep.errors import MachineError
from instep.launch import environment
from instep.launch.engines import hardware
from instep.launch.engines.local import LocalEngine
from instep.launch.training import Runner
from instep.records.plan import STEP_CHECK, Plan
from instep.records.setups import Setup
from instep.records.store import CaseFolder

# Each rank leaves a daemon behind, in a session of its own.
LINGERS = """
import os, subprocess, sys, time
daemon = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
print(os.getpid(), daemon.pid, flush=True)
time.sleep(600)
"""

# gloo's threads get the core only when the main thread leaves it, as on a very busy machine.
STARVES_GLOO = """
import os, pathlib, sys, torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
cores = sorted(os.sched_getaffinity(0))
for thread in pathlib.Path("/proc/self/task").iterdir():
    os.sched_setaffinity(int(thread.name), {cores[dist.get_rank() % len(cores)]})
    if "runloop" in (thread / "comm").read_text():
        os.sched_setscheduler(int(thread.name), os.SCHED_IDLE, os.sched_param(0))
for _ in range(2):
    model(torch.ones(4, 4)).mean().backward()
    optimizer.step()
dist.destroy_process_group()
sys.exit(int(sys.argv[1]))
"""


@pytest.mark.parametrize(
    ("ranks", "plan", "threads"),
    [
        (4, {"controls": STEP_CHECK}, "2"),
        (1, {"controls": STEP_CHECK, "is_reference": True}, "8"),
        (2, {"controls": STEP_CHECK, "is_reference": True}, "4"),
        (1, {"is_reference": True}, "2"),  # a full run's reference is timed against a rank
    ],
)
def test_only_the_step_checks_reference_takes_over_the_idle_cores(tmp_path, monkeypatch, ranks, plan, threads):
    monkeypatch.setattr(hardware, "cores", lambda: 8)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    setup = Setup(script=tmp_path / "train.py", cwd=tmp_path, ranks=ranks)
    with LocalEngine().provision(4, cpu=True) as allocation:
        processes = environment.processes(setup, Plan(folder=str(tmp_path), **plan), allocation)
    assert [process.env["OMP_NUM_THREADS"] for process in processes] == [threads] * ranks


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "code", "status"),
    [((), "0", "finished"), (("-m", "torch.distributed.run"), "0", "finished"), ((), "3", "crashed")],
)
def test_torchs_race_at_shutdown_does_not_replace_the_scripts_status(tmp_path, launcher, code, status):
    (tmp_path / "train.py").write_text(STARVES_GLOO)
    command = {"command": (sys.executable, *launcher, "--nproc-per-node=2", "train.py")}
    setup = Setup(**(command if launcher else {"script": tmp_path / "train.py"}), args=(code,), cwd=tmp_path, ranks=2)
    with LocalEngine().provision(2, cpu=True) as allocation:
        for attempt in range(3):
            training = Runner(allocation, CaseFolder(tmp_path)).train(f"attempt-{attempt}", setup)
            assert (training.status, "SIGABRT" in training.message) == (status, False), training.log


def started_processes(folder):
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        ids = [int(word) for log in folder.glob("**/*candidate/rank-*.log") for word in log.read_text().split()]
        if len(ids) == 4:
            return ids
        time.sleep(0.1)
    raise AssertionError("the ranks never started")


def test_a_timeout_leaves_no_process(tmp_path):
    (tmp_path / "train.py").write_text(LINGERS)
    with LocalEngine().provision(2, cpu=True) as allocation:
        setup = Setup(script=tmp_path / "train.py", cwd=tmp_path, ranks=2, timeout=0.1)
        with Runner(allocation, CaseFolder(tmp_path)).start("candidate", setup) as running:
            ids = started_processes(tmp_path)
            training = running.wait()
    assert (training.status, "timeout of 0.1 s" in training.message) == ("timeout", True)
    assert not any(map(psutil.pid_exists, ids))


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_ending_instep_leaves_no_process(tmp_path, instep_home, ending):
    (tmp_path / "train.py").write_text(LINGERS)
    command = [sys.executable, "-m", "instep", "check", "--cpu", "--ranks", "2", "train.py"]

    def heed_interrupts():  # a shell's background job ignores them
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, preexec_fn=heed_interrupts) as instep:
        started_processes(instep_home)
        descendants = psutil.Process(instep.pid).children(recursive=True)
        instep.send_signal(ending)
        assert b"Traceback" not in instep.stderr.read()
    _, alive = psutil.wait_procs(descendants, timeout=10)
    assert len(descendants) >= 4
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []


def test_killing_the_supervisor_leaves_no_process(tmp_path):
    (tmp_path / "train.py").write_text(LINGERS.replace("start_new_session=True", "start_new_session=True, env={}"))
    with LocalEngine().provision(2, cpu=True) as allocation:
        setup = Setup(script=tmp_path / "train.py", cwd=tmp_path, ranks=2)
        with (
            pytest.raises(MachineError, match="supervises the ranks ended"),
            Runner(allocation, CaseFolder(tmp_path / "case")).start("candidate", setup) as running,
        ):
            processes = [psutil.Process(number) for number in started_processes(tmp_path)]
            bystander = subprocess.Popen(["sleep", "60"])
            processes[0].parent().kill()
            running.wait()
    assert [each for each in processes if each.is_running() and each.status() != psutil.STATUS_ZOMBIE] == []
    assert bystander.poll() is None
    bystander.kill()
