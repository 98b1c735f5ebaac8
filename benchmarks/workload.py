"""The training that benchmarks/cost.py measures. Rank 0 prints its mean step time and its peak memory."""

import argparse
import os
import resource
import socket
import statistics
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--model", choices=["small", "mlp", "gpt2", "sharded"], default="mlp")
parser.add_argument("--batch-size", type=int, default=256)
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--fault", action="store_true", help="centre the inputs of the last layer over each rank's batch")
parser.add_argument("--turns", help="a Unix socket that says when each step may begin")
args = parser.parse_args()

dist.init_process_group("gloo")
torch.manual_seed(0)
if args.model == "gpt2":
    from transformers import GPT2Config, GPT2LMHeadModel

    net, data = GPT2LMHeadModel(GPT2Config()), TensorDataset(*[torch.randint(50257, (64, 128))] * 2)
elif args.model == "sharded":
    net = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(48)))
    data = TensorDataset(torch.randn(64, 1024), torch.randint(10, (64,)))
else:
    width = 1024 if args.model == "mlp" else 32
    net = nn.Sequential(nn.Linear(784, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10))
    data = TensorDataset(torch.randn(8192, 784), torch.randint(10, (8192,)))
if args.fault:
    net[-1].register_forward_pre_hook(lambda _, inputs: inputs[0] - inputs[0].mean(0))
if args.model == "sharded":
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    *_, model = (fully_shard(module, mesh=mesh) for module in (*net, net))
else:
    model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.AdamW(model.parameters())
sampler = DistributedSampler(data)
loader = DataLoader(data, args.batch_size, sampler=sampler)
if args.turns:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # one core may be slower than another
    turns = socket.socket(socket.AF_UNIX)
    turns.connect(args.turns)
steps, began = [], time.perf_counter()
while len(steps) < args.steps:
    sampler.set_epoch(len(steps))
    for x, y in loader:
        optimizer.zero_grad()
        loss = model(x, labels=y).loss if args.model == "gpt2" else nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        steps.append(time.perf_counter() - began)
        if args.turns:
            turns.sendall(b".")
            turns.recv(1)
        began = time.perf_counter()
        if len(steps) == args.steps:
            break
if dist.get_rank() == 0:
    print("measured", statistics.mean(steps[len(steps) // 5 :]), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
dist.destroy_process_group()
time.sleep(0.05)  # or a late gloo thread may abort the bare run as Python shuts down
