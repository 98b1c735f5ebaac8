"""What a training on one machine listens on."""

import sys

import pytest

from instep.launch.engines.local import LocalEngine
from instep.launch.training import Runner
from instep.records.setups import Setup
from instep.records.store import CaseFolder

LOOK = """
import psutil
family = [psutil.Process(), *(each for each in psutil.Process().parents() if "torch.distributed.run" in each.cmdline())]
print("LISTENS", *(one.laddr.ip for each in family for one in each.net_connections() if one.status == "LISTEN"))
"""
TORCH = "import torch.distributed as dist; dist.init_process_group('gloo'); dist.barrier()"
STORE = """
import socket, torch.distributed as dist
first = dist.TCPStore(socket.gethostname(), 0, 1, True, multi_tenant=True)
second = dist.TCPStore("localhost", first.port, 1, True, multi_tenant=True)
first.set("key", "value")
assert dist.TCPStore(socket.gethostname(), first.port).get("key") == second.get("key")
"""
TENSORFLOW = "import tensorflow as tf; strategy = tf.distribute.MultiWorkerMirroredStrategy()"
TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=1", "train.py")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "command", "ranks"),
    [(TORCH + STORE, (), 1), (TORCH, TORCHRUN, 1), (TENSORFLOW, (), 2)],
    ids=["torch", "torchrun", "tensorflow"],
)
def test_only_loopback(tmp_path, code, command, ranks):
    (tmp_path / "train.py").write_text(code + LOOK)
    setup = Setup(script=None if command else tmp_path / "train.py", command=command, cwd=tmp_path, ranks=ranks)
    with LocalEngine().provision(ranks, cpu=True) as allocation:
        training = Runner(allocation, CaseFolder(tmp_path / "case")).train("candidate", setup)
    assert training.ok, training.log
    addresses = training.files.log(0).read_text().partition("LISTENS")[2].partition("\n")[0].split()
    assert {address.removeprefix("::ffff:") for address in addresses} == {"127.0.0.1"}
