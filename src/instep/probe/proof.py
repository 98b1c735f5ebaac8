"""The preflight's script: each rank tries the collectives, and writes down what it got.

python -m instep.probe.proof [FRAMEWORK]
"""

from __future__ import annotations

import importlib.util
import json
import os
import platform
import shutil
import sys
from dataclasses import asdict, replace

from instep.probe.session import current_session
from instep.records.folders import write_whole
from instep.records.messages import Collectives, Proof

_Tried = tuple[dict[str, str], Collectives | None]  # with which versions, and what came of it


def _with_torch(gpu: bool) -> _Tried:
    import torch
    import torch.distributed as dist

    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if gpu else torch.device("cpu")
    versions = {"torch": torch.__version__}
    if gpu:
        torch.cuda.set_device(device)
        versions |= {"ROCm": torch.version.hip} if torch.version.hip else {"CUDA": torch.version.cuda}
        versions["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
    dist.init_process_group("nccl" if gpu else "gloo")
    ones, rank = torch.ones(1, device=device), torch.tensor([float(dist.get_rank())], device=device)
    gathered = [torch.empty_like(rank) for _ in range(dist.get_world_size())]
    dist.all_gather(gathered, rank)
    dist.all_reduce(ones)
    dist.all_reduce(rank)
    results = ones.item(), rank.item() / len(gathered), [each.item() for each in gathered]
    dist.destroy_process_group()
    return versions, Collectives("NCCL" if gpu else "gloo", *results)


def _with_tensorflow(_: bool) -> _Tried:
    """The probe gives either strategy its devices. Workers open ports to everyone, so one node does without them."""
    one_node = os.environ["GROUP_WORLD_SIZE"] == "1"
    if one_node and int(os.environ["RANK"]):
        return {}, None
    import tensorflow as tf

    name = "MirroredStrategy" if one_node else "MultiWorkerMirroredStrategy"
    strategy = getattr(tf.distribute, name)()
    ones = strategy.experimental_distribute_values_from_function(lambda _: tf.ones([1]))
    ranks = strategy.experimental_distribute_values_from_function(
        lambda replica: tf.constant([float(replica.replica_id_in_sync_group)])
    )
    return {"tensorflow": tf.__version__}, Collectives(
        over=name,
        sum=float(strategy.reduce("sum", ones, axis=None)[0]),
        mean=float(strategy.reduce("mean", ranks, axis=None)[0]),
        gather=strategy.gather(ranks, axis=0).numpy().tolist(),
    )


def main(wanted: str = "torch") -> None:
    plan = current_session().plan
    provers = {"torch": _with_torch, "tensorflow": _with_tensorflow}
    present = [name for name in (wanted, *provers) if importlib.util.find_spec(name)]
    versions, collectives = provers[present[0]](plan.gpu) if present else ({}, None)
    node = os.environ.get("SLURMD_NODENAME") or platform.node()
    proof = Proof(node, {"Python": platform.python_version(), **versions}, collectives)
    if os.path.isdir("/dev/shm"):
        proof = replace(proof, shared_memory=shutil.disk_usage("/dev/shm").free)
    write_whole(plan.files.message("proof", os.environ["RANK"]), json.dumps(asdict(proof)))


if __name__ == "__main__":
    main(*sys.argv[1:])
