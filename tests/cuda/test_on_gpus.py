"""What only a GPU can show. With a single one, the ranks share it."""

import json
import subprocess
import sys

import pytest
from gpu_kit import SCRIPT

from instep.gates.timing import Estimate, timing_of
from instep.launch.engines.local import LocalEngine
from instep.launch.training import Runner
from instep.records.setups import Setup
from instep.records.store import CaseFolder

pytestmark = pytest.mark.cuda


@pytest.fixture
def instep(tmp_path):
    def run(command, *words):
        line = [sys.executable, "-m", "instep", command, f"--json={tmp_path / 'result.json'}", *map(str, words)]
        done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
        assert (tmp_path / "result.json").exists(), done.stdout + done.stderr
        result = json.loads((tmp_path / "result.json").read_text())
        faults = [found["cause"] for found in result["findings"] if found["severity"] == "fault"]
        return result["verdict"], faults, done.stdout

    return run


@pytest.fixture
def check(instep):
    return lambda *switches: instep("check", "--share-gpu", "--ranks=2", "--steps=20", SCRIPT, *switches)


@pytest.fixture
def suite(instep, tmp_path, monkeypatch):
    monkeypatch.delenv("PREFECT_API_URL", raising=False)
    monkeypatch.setenv("PREFECT_HOME", str(tmp_path / "prefect"))

    def run(checks, *switches):
        case = {"script": str(SCRIPT), "args": switches, "ranks": 2, "checks": checks}
        (tmp_path / "suite.yaml").write_text(json.dumps({"engine": {"share_gpu": True}, "cases": [case]}))
        return instep("run", "suite.yaml")

    return run


def test_a_healthy_script(check, gpus):
    """A healthy ConvNet passes in TF32 with cudnn.benchmark, and the report names the GPU and NCCL"""
    verdict, _, printed = check("--tf32")
    assert verdict == "pass" and f"with nccl ({gpus[0].name})" in printed, printed


def test_a_planted_fault(check):
    """A bypassed wrapper is named, with its line"""
    _, faults, printed = check("--bypass")
    assert faults == ["gradients-not-synced"] and "logits = (net if" in printed, printed


def test_replay(check):
    """Autocast, dropout and noise from the GPU's generator pass, and don't hide a scaled loss"""
    habits = ("--autocast", "--dropout", "--noise")
    assert check(*habits)[0] == "pass"
    assert check(*habits, "--times-world")[1] == ["gradient-scale"]


def test_a_script_that_leaves_its_gpus_alone(check):
    """A script that stays on the CPU is reported so"""
    verdict, _, printed = check("--on-cpu")
    assert verdict == "pass" and "Ran on CPU processes with gloo" in printed, printed


def test_offloaded_shards(check):
    """FSDP2 with shards on the CPU passes over an NCCL-only group"""
    if not hasattr(pytest.importorskip("torch.distributed.fsdp"), "fully_shard"):
        pytest.skip("needs torch 2.6")
    verdict, _, printed = check("--offload")
    assert verdict == "pass", printed


def test_a_hang(check):
    """Ranks that hang in NCCL are said to diverge, after five minutes"""
    _, faults, printed = check("--extra-barrier")
    assert faults == ["ranks-diverge"], printed


def test_step_times(tmp_path):
    """A step's time is the GPU's, within 10%, in a script that never waits for it"""
    setup = Setup(script=SCRIPT, args=("--busy",), cwd=tmp_path, ranks=1)
    with LocalEngine().provision(1, require_gpus=True) as allocation:
        training = Runner(allocation, CaseFolder(tmp_path)).train("candidate", setup)
    assert training.ok, training.log
    timing = timing_of(training)
    own = float(training.files.log(0).read_text().partition("seconds a step:")[2].split()[0])
    assert Estimate.of_steps([timing]).value == pytest.approx(own, rel=0.1)
    assert timing.seconds.min() > own / 2


def test_parity_and_checkpoints(suite, gpus):
    """Default parity, reload and resume pass in TF32, also where a script never calls set_device"""
    verdict, _, printed = suite(["parity", "reload", "resume"], "--tf32", "--saves", "--only-moves")
    assert verdict == "pass", printed


def test_a_second_gpu(suite, gpus):
    """Each rank's own GPU and generator are used, where that is not the first"""
    if len(gpus) < 2:
        pytest.skip("needs two GPUs")
    verdict, _, printed = suite(["steps", "reload"], "--dropout", "--noise", "--saves", "--only-moves")
    assert verdict == "pass", printed


def test_keras(instep, gpus):
    """MirroredStrategy passes on two GPUs"""
    from corpus.keras_cases import SCRIPT

    from instep.launch.engines.local import usable_gpus

    if len((usable := usable_gpus([Setup(script=SCRIPT, cwd=SCRIPT.parent, ranks=2)])).gpus) < 2:
        pytest.skip(usable.obstacle or "needs two GPUs")
    verdict, _, printed = instep("check", "--ranks=2", SCRIPT)
    assert verdict == "pass" and "GPUs with MirroredStrategy" in printed, printed
