"""`instep watch` on real ranks."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from suite_kit import until, validate_only_case, write_suite

from instep.cli import main
from instep.suite.load import load_suite

JOB = Path(__file__).with_name("job.py")
WATCH = [sys.executable, "-m", "instep", "watch", "--every=5", "--json=result.json", "--"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def start_ranks(*args, prefix=WATCH, homes=None):
    """Each by a command of its own, as on two nodes."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": "2"}
    envs = [os.environ | meeting | {"RANK": str(rank), "OMP_NUM_THREADS": "1"} for rank in range(2)]
    envs[1] |= {"INSTEP_HOME": str(homes)} if homes else {}
    command = [*prefix, sys.executable, JOB, *args]
    return [subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) for env in envs]


def statuses(ranks):
    return [(rank.communicate(timeout=300), rank.returncode)[1] for rank in ranks]


def findings():
    result = json.loads(Path("result.json").read_text())
    return result["verdict"], [(each["cause"], each["step"], each["tensor"]) for each in result["findings"]]


def test_a_healthy_job_passes_with_its_files_bit_for_bit_and_leaves_no_looks(instep_home):
    assert statuses(start_ranks("none", prefix=[])) == [0, 0]
    bare = {path: path.read_bytes() for path in Path().glob("*.pt")}
    for path in bare:
        path.unlink()
    assert statuses(start_ranks("none")) == [0, 0]
    assert findings() == ("pass", []) and len(bare) == 2
    assert {path: path.read_bytes() for path in bare} == bare
    assert not list((instep_home / "looks").iterdir())


@pytest.mark.slow
def test_a_fault_is_told_while_the_job_runs_on_and_signals_reach_the_job():
    ranks = start_ranks("skip", "by-hand", "waits")
    line = next(line for line in ranks[0].stderr if line.startswith("instep:"))
    assert "Step 35, gradient: the copies of 1 tensor" in line and not Path("rank-0.pt").exists()
    ranks[1].send_signal(signal.SIGUSR1)
    assert statuses(ranks) == [1, 0] and Path("rank-0.pt").exists()
    assert findings() == ("fail", [("gradients-not-synced", 35, "0.bias")])


@pytest.mark.parametrize(
    ("args", "verdict", "found"),
    [
        pytest.param("rate sharded", "fail", [("schedule-differs", 30)], marks=pytest.mark.slow),
        pytest.param("ours", "inconclusive", [("unsupported", None)], marks=pytest.mark.slow),
        *(
            pytest.param(*case, marks=pytest.mark.exhaustive)
            for case in [
                ("none sharded", "pass", []),
                ("bypass", "fail", [("gradients-not-synced", 35)]),
                ("none zero 2", "pass", []),
                ("none zero 3", "pass", []),
                ("rate zero 3", "fail", [("schedule-differs", 30)]),
                ("rate flat", "fail", [("schedule-differs", 30)]),
                ("nan scaled", "fail", [("not-finite", 50)]),
                ("none scaled", "pass", []),
                ("nan", "fail", [("not-finite", 35)]),
                ("seeds", "fail", [("shards-overlap", 30)]),
                ("no-sampler", "fail", [("not-sharded", 1)]),
                ("exit", "error", []),
            ]
        ),
    ],
)
def test_under_torchrun(args, verdict, found):
    subprocess.run([*WATCH, *TORCHRUN, JOB, *args.split()], timeout=300)
    assert (findings()[0], [each[:2] for each in findings()[1]]) == (verdict, found)
    assert Path("log.csv").exists()


@pytest.mark.exhaustive
def test_nodes_that_share_no_folder_are_not_passed(tmp_path):
    assert statuses(start_ranks("none", homes=tmp_path / "elsewhere")) == [3, 0]
    assert "The looks of rank 1 never came" in Path("result.json").read_text()


@pytest.mark.slow
def test_a_suites_full_run_is_watched(tmp_path):
    shutil.copy(JOB, tmp_path)
    case = "script: job.py, args: [bypass], ranks: 2, reference: none, history: log.csv"
    suite = write_suite(tmp_path, f"{case}, checks: {{accuracy: {{val_accuracy: {{min: 0.9}}}}}}")
    accuracy, watch = validate_only_case(load_suite(suite)).checks
    assert (accuracy.verdict, watch.check, watch.verdict) == ("pass", "watch", "fail")
    assert [(finding.cause, finding.step) for finding in watch.findings] == [("gradients-not-synced", 32)]


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_reaches_the_job_once(send):
    counts = "import signal, time; signal.signal(signal.SIGUSR1, lambda *_: print('got')); print('up'); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*WATCH, sys.executable, "-uc", counts], start_new_session=True, **pipes) as watch:
        assert watch.stdout.readline() == "up\n"
        until(lambda: len(psutil.Process(watch.pid).children()) == 2)
        time.sleep(0.3)
        send(watch.pid, signal.SIGUSR1)
        assert watch.stdout.readline() == "got\n"
        time.sleep(1)
        assert "got" not in watch.communicate("\n")[0]


def test_a_job_that_trains_nothing_is_no_pass_and_a_missing_program_is_refused(capfd):
    assert main(["watch", "--", sys.executable, "-c", "print('mine')"]) == 3
    assert main(["watch", "--", "sh", "-c", "exit 9"]) == 4
    assert (main(["watch", "--", "no-such-program"]), main(["watch"])) == (2, 2)
    printed = "".join(capfd.readouterr())
    for words in ("mine\n", "saw no step", "ended with status 9", "Can't start no-such-program", "Name the job's"):
        assert words in printed
