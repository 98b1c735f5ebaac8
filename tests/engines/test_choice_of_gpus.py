"""Which GPUs a training gets, with stand-ins for the driver and for torch."""

import os
import threading

import gpu_kit
import pytest

from instep.cli import main
from instep.errors import MachineError
from instep.launch.engines import hardware, local
from instep.launch.engines.local import LocalEngine, default_ranks, usable_gpus
from instep.launch.training import Runner
from instep.records.setups import Devices, Setup, Training
from instep.records.store import CaseFolder
from instep.records.trace import Header, RankTrace, Step

SHOWS = "import os, sys; print(*(os.environ.get(name, '-') for name in sys.argv[1:]))"


@pytest.fixture
def driver(tmp_path, monkeypatch):
    """It lists three GPUs."""
    gpu_kit.write_driver(tmp_path, 3)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(local, "_GPU_LOCKS", tmp_path)
    monkeypatch.setattr(local, "_surveyed", {})


@pytest.fixture
def torch_with(driver, tmp_path, monkeypatch):
    return lambda **given: monkeypatch.setenv("PYTHONPATH", gpu_kit.write_torch(tmp_path / "site", **given))


@pytest.fixture
def three_gpus(torch_with):
    torch_with(names=["Test GPU"] * 3)


def variables(folder, allocation, *names):
    (folder / "train.py").write_text(SHOWS)
    setup = Setup(script=folder / "train.py", args=names, cwd=folder, ranks=2)
    training = Runner(allocation, CaseFolder(folder)).train("candidate", setup)
    return [training.files.log(rank).read_text().split() for rank in range(2)]


@pytest.mark.parametrize(
    ("visible", "entries"),
    [
        ("2,0", ["2", "0"]),
        ("", []),
        ("-1", []),
        ("1, 7, 0", ["1"]),
        ("0,0", ["0"]),
        ("NoDevFiles", []),
        ("MIG-a,MIG-b", ["MIG-a"]),
        ("1,MIG-a", ["1"]),
    ],
)
def test_cuda_visible_devices_is_honoured(three_gpus, monkeypatch, visible, entries):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [gpu.entry for gpu in hardware.visible_gpus()] == entries


def test_too_few_gpus_mean_cpu_processes_unless_they_are_required(three_gpus):
    with LocalEngine().provision(4) as allocation:
        assert (allocation.devices.kind, allocation.devices.backend) == ("cpu", "gloo")
    with (
        pytest.raises(MachineError, match="4 GPUs would be needed, where 3 can be used"),
        LocalEngine().provision(4, require_gpus=True),
    ):
        pass


def test_runs_never_share_a_gpu(three_gpus):
    second = []

    def wait_for_two():
        with LocalEngine().provision(2) as allocation:
            second.extend(slot.gpu.entry for slot in allocation.slots)

    with LocalEngine().provision(2) as first, LocalEngine().provision(1) as beside:
        assert [slot.gpu.entry for slot in (*first.slots, *beside.slots)] == ["0", "1", "2"]
        waiting = threading.Thread(target=wait_for_two)
        waiting.start()
        waiting.join(1)
        assert second == []
    waiting.join(30)
    assert len(set(second)) == 2


def test_each_rank_gets_torchruns_environment_and_its_own_gpu(three_gpus, tmp_path):
    names = ["RANK", "LOCAL_RANK", "WORLD_SIZE", "CUDA_VISIBLE_DEVICES"]
    (tmp_path / "train.py").write_text(f"import os, sys; print(*map(os.environ.get, {names}), *sys.argv[1:])")
    setup = Setup(script=tmp_path / "train.py", args=("{ranks}", "$HOME;x"), cwd=tmp_path, ranks=2)
    with LocalEngine().provision(2) as allocation:
        training = Runner(allocation, CaseFolder(tmp_path)).train("candidate", setup)
    assert training.given.backend == "nccl"
    assert [training.files.log(rank).read_text() for rank in (0, 1)] == [
        "0 0 2 0,1 2 $HOME;x\n",
        "1 1 2 0,1 2 $HOME;x\n",
    ]


@pytest.mark.parametrize(
    ("torch", "reason"),
    [
        ({"cuda": None}, "torch 2.9.0 was built without CUDA or ROCm"),
        ({"names": []}, "the driver may be too old"),
        ({"nccl": False}, "was built without NCCL"),
        ({"start": "raise OSError('libcudnn.so.9 is missing')"}, "broke when it was asked.*libcudnn.so.9 is missing"),
    ],
)
def test_gpus_that_the_framework_can_not_use_are_left_alone_and_the_report_says_why(
    torch_with, tmp_path, torch, reason
):
    torch_with(**torch)
    assert default_ranks(Setup(cwd=tmp_path, ranks=0)) == 2
    with LocalEngine().provision(2) as allocation:
        assert allocation.devices.kind == "cpu"
        (remark,) = Runner(allocation, CaseFolder(tmp_path)).remarks
    with pytest.raises(MachineError, match=reason) as raised, LocalEngine().provision(2, require_gpus=True):
        pass
    assert remark.removeprefix("The GPUs were not used: ") in str(raised.value)


def test_both_sides_frameworks_must_be_able_to(three_gpus, tmp_path):
    able = Setup(cwd=tmp_path, ranks=2)
    unable = Setup(cwd=tmp_path, ranks=1, env={"PYTHONPATH": gpu_kit.write_torch(tmp_path / "old", cuda=None)})
    assert (default_ranks(able), usable_gpus([able, unable]).gpus) == (3, ())


@pytest.mark.slow
def test_the_real_cpu_build_passes_a_script_beside_gpus_and_claims_none(driver, tmp_path, capsys):
    if pytest.importorskip("torch").version.cuda:
        pytest.skip("needs a CPU build")
    assert main(["check", "--steps=3", str(gpu_kit.SCRIPT)]) == 0
    printed = capsys.readouterr().out
    assert "2 ranks against" in printed and "Ran on CPU processes with gloo" in printed
    assert "was built without CUDA or ROCm" in printed


def test_amds_gpus_are_chosen_by_hips_variable_too(torch_with, tmp_path, monkeypatch):
    torch_with(cuda=None, hip="6.4", names=["MI300X"] * 4)
    (tmp_path / "nvidia-smi").unlink()
    monkeypatch.setattr(hardware, "_DEVICE_FILES", [str(tmp_path)])
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "3,1,0")
    with LocalEngine().provision(2) as allocation:
        assert allocation.devices.names == ("MI300X",) * 2
        assert variables(tmp_path, allocation, "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES") == [["3,1", "3,1"]] * 2
    with LocalEngine().provision(2, cpu=True) as allocation:
        assert variables(tmp_path, allocation, "HIP_VISIBLE_DEVICES") == [["-1"]] * 2


def test_mig_instances_count_as_one(torch_with):
    torch_with(names=["A100 MIG 1g.10gb"] * 3)
    assert [gpu.entry for gpu in usable_gpus().gpus] == ["0"]


def test_ranks_that_share_a_gpu_are_hosts_of_their_own_to_nccl(torch_with, tmp_path):
    torch_with(names=["Test GPU"])
    with LocalEngine(share_gpu=True).provision(2) as allocation:
        assert allocation.devices.describe() == "one shared GPU with nccl (Test GPU)"
        seen = variables(tmp_path, allocation, "RANK", "LOCAL_RANK", "CUDA_VISIBLE_DEVICES", "NCCL_HOSTID")
    assert seen == [["0", "0", "0", "instep-0"], ["1", "0", "0", "instep-1"]]


def test_sharing_needs_a_gpu(torch_with):
    torch_with(cuda=None)
    with pytest.raises(MachineError, match="without CUDA"), LocalEngine(share_gpu=True).provision(2):
        pass


@pytest.mark.parametrize(
    ("device", "backend", "steps", "words"),
    [
        ("cpu", "gloo", 1, "CPU processes with gloo (EPYC)"),
        ("H100", "gloo", 1, "GPUs with gloo (H100)"),
        ("H100", "MirroredStrategy", 1, "GPUs with MirroredStrategy (H100)"),
        ("cpu", "nccl", 0, "GPUs (Listed)"),
    ],
)
def test_a_training_states_what_its_ranks_used_and_not_what_it_was_given(device, backend, steps, words):
    given = Devices("gpu", "nccl", ("Listed",), "EPYC")
    training = Training(setup=None, files=None, given=given, status="finished", seconds=1)
    training.traces = [RankTrace(Header(0, 1, "torch", device, backend, {}), [Step(0, 0.0)] * steps)]
    assert training.devices.describe() == words
