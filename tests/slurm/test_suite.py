"""Whole suites and `instep doctor` on two nodes."""

import json
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

TRAIN = """
import os, sys, torch, torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("nccl")
gpu = int(os.environ["SLURM_LOCALID"])
torch.manual_seed(0)
x = torch.randn(64, 4)
data = TensorDataset(x, x.sum(1, keepdim=True))
layers = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1)).to(gpu)
model = torch.nn.parallel.DistributedDataParallel(layers, device_ids=[gpu])
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
sampler = DistributedSampler(data)
for epoch in range(3):
    sampler.set_epoch(epoch)
    for x, y in DataLoader(data, batch_size=8, sampler=sampler):
        optimizer.zero_grad()
        forward = model.module if "--bypass" in sys.argv else model
        torch.nn.functional.mse_loss(forward(x.to(gpu)), y.to(gpu)).backward()
        optimizer.step()
    torch.save(model.state_dict(), f"checkpoint-{dist.get_rank()}.pt")
dist.destroy_process_group()
"""
SUITE = """
name: cluster
engine: {kind: slurm, partition: gpu, nodes: 2, gpus_per_node: 1, time: 30, sbatch: {comment: nightly}}
cases:
  - {name: healthy, script: train.py, ranks: 2, checks: {steps: {}, parity: {loss: {atol: 1e-4}}}}
  - {name: planted, script: train.py, args: [--bypass], ranks: 2, checks: {steps: {}}}
"""


@pytest.fixture
def instep(slurm, tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text(TRAIN)
    (tmp_path / "suite.yaml").write_text(SUITE)
    monkeypatch.delenv("PREFECT_API_URL", raising=False)
    monkeypatch.setenv("PREFECT_HOME", str(tmp_path / ".prefect"))

    def run(*arguments):
        command = [sys.executable, "-m", "instep", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=1200)

    return run


def test_a_healthy_case_passes_and_a_planted_fault_is_named(instep, slurm, tmp_path):
    done = instep("run", "suite.yaml", "--json", "result.json")
    assert done.returncode == 1, done.stdout + done.stderr
    result = json.loads((tmp_path / "result.json").read_text())
    assert [(check["case"], check["check"], check["verdict"]) for check in result["checks"]] == [
        ("healthy", "steps", "pass"),
        ("healthy", "parity", "pass"),
        ("planted", "steps", "fail"),
    ], done.stdout
    faults = [(found["cause"], found["step"]) for found in result["findings"] if found["severity"] == "fault"]
    assert faults == [("gradients-not-synced", 0)]
    assert "runs on n1, n2" in done.stdout + done.stderr
    assert slurm("squeue", "-h") == "" and not list(tmp_path.glob("*.pt"))


def test_doctor_proves_that_both_nodes_see_the_run_folder(instep, tmp_path):
    done = instep("doctor", "suite.yaml")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Run folder: read and written on n1, n2" in done.stdout and "a sum of ones is 2" in done.stdout

    (tmp_path / "suite.yaml").write_text(SUITE.replace("partition: gpu", "partition: nowhere"))
    done = instep("doctor", "suite.yaml")
    assert done.returncode == 4 and "ERROR  Slurm refused the job: invalid partition" in done.stdout


KERAS = """
import numpy as np, tensorflow as tf, tf_keras as keras

strategy = tf.distribute.MultiWorkerMirroredStrategy()
keras.utils.set_random_seed(0)
x = np.random.RandomState(0).randn(64, 4).astype("float32")
with strategy.scope():
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(8, "tanh"), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
model.fit(tf.data.Dataset.from_tensor_slices((x, x.sum(1))).batch(16), epochs=2, verbose=0)
"""


@pytest.mark.exhaustive
def test_keras_workers_on_two_nodes(instep, tmp_path):
    (tmp_path / "train.py").write_text(KERAS)
    done = instep("run", "suite.yaml", "--case", "healthy", "--json", "result.json")
    assert done.returncode == 0, done.stdout + done.stderr
    checks = json.loads((tmp_path / "result.json").read_text())["checks"]
    assert [check["verdict"] for check in checks] == ["pass", "pass"]


@pytest.mark.exhaustive
def test_doctor_proves_tensorflows_collectives_between_nodes(instep, tmp_path):
    (tmp_path / "train.py").write_text(KERAS)
    done = instep("doctor", "suite.yaml")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Collectives over MultiWorkerMirroredStrategy: a sum of ones is 2" in done.stdout
