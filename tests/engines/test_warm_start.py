"""Further experiments are forked from one import of torch, and the script must not be able to tell."""

import json
import os
import signal
import time
from dataclasses import replace

import psutil
import pytest

from instep.errors import MachineError
from instep.launch.engines.local import LocalEngine
from instep.launch.training import Runner
from instep.records.plan import Plan
from instep.records.setups import Setup
from instep.records.store import CaseFolder

PINNED = Plan.step_check(5)
SCRIPT = """
import json, os, random, signal, subprocess, sys, tempfile, time
warm = "torch" in sys.modules
descriptors = sorted(os.listdir("/proc/self/fd"))
if "sets-a-variable" in sys.argv:
    os.environ["OMP_NUM_THREADS"] = "3"
import torch
weight = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(weight.parameters(), 0.1)
if "compiles" in sys.argv:
    torch.compile(weight)
weight(torch.randn(3, 2)).sum().backward()
optimizer.step()
seen = {
    "names": [__name__, __file__, __package__, sys.argv, sys.orig_argv, sys.path, os.getcwd()],
    "draws": [random.random(), torch.rand(1).item()],
    "process": [descriptors, torch.get_num_threads(), os.getsid(0) == os.getpid(), signal.getsignal(signal.SIGTERM)],
    "temporary": tempfile.gettempdir() == os.environ["TMPDIR"],
    "file": open("notes.txt").read(),
}
open("notes.txt", "w").write("changed")
print(json.dumps({"warm": warm, "seen": seen}))
if warm and "breaks" in sys.argv:
    raise ValueError("only now")
if warm and "exits" in sys.argv:
    sys.exit(3)
if warm and "lingers" in sys.argv:
    daemon = subprocess.Popen(["sleep", "600"], start_new_session=True)
    print(os.getppid(), os.getpid(), daemon.pid)
    time.sleep(600)
"""


@pytest.fixture
def runner(tmp_path):
    with LocalEngine().provision(2, cpu=True) as allocation:
        yield Runner(allocation, CaseFolder(tmp_path / "case"))


@pytest.fixture
def setup(tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / "train.py").write_text(SCRIPT)
    (project / "notes.txt").write_text("mine")
    return Setup(script=project / "train.py", cwd=project, ranks=1, timeout=300)


def printed(training):
    assert training.status == "finished", training.log
    return json.loads(training.files.log(0).read_text().splitlines()[-1])


@pytest.mark.parametrize(
    "change",
    [
        {"guard": "mount"},
        pytest.param({"guard": "landlock", "script": None, "module": "train"}, marks=pytest.mark.slow),
    ],
)
def test_the_script_sees_the_same_and_its_files_stay_safe(runner, setup, change):
    cold, *later = (printed(runner.train("steps", replace(setup, **change), PINNED)) for _ in range(3))
    assert [one["warm"] for one in (cold, *later)] == [False, True, True]
    assert [one["seen"] for one in later] == [cold["seen"]] * 2
    assert cold["seen"]["file"] == (setup.cwd / "notes.txt").read_text() == "mine"


@pytest.mark.slow
@pytest.mark.parametrize(("word", "plan"), [("sets-a-variable", PINNED), ("compiles", PINNED), ("", Plan())])
def test_a_script_that_could_tell_and_a_full_run_start_cold(runner, setup, word, plan):
    runner.train("steps", replace(setup, args=(word,)), PINNED)
    assert not printed(runner.train("steps", replace(setup, args=(word,)), plan))["warm"]


@pytest.mark.slow
@pytest.mark.parametrize(("word", "how"), [("breaks", "with ValueError: only now"), ("exits", "with exit status 3")])
def test_a_crash_is_told(runner, setup, word, how):
    training = [runner.train("steps", replace(setup, args=(word,)), PINNED) for _ in range(2)][-1]
    assert training.status == "crashed" and f"died first, {how}" in training.message


@pytest.mark.slow
def test_no_process_outlives_a_killed_supervisor(runner, setup):
    setup = replace(setup, args=("lingers",))
    runner.train("steps", setup, PINNED)
    with runner.start("steps", setup, PINNED) as running:
        while len(lines := running.files.log(0).read_text().splitlines() if running.files.log(0).exists() else []) < 2:
            running.job.verify()
            time.sleep(0.05)
        supervisor, *others = map(int, lines[-1].split())
        os.kill(supervisor, signal.SIGKILL)
        with pytest.raises(MachineError, match="supervises the ranks"):
            running.wait()
    assert [pid for pid in others if psutil.pid_exists(pid) and psutil.Process(pid).status() != "zombie"] == []
