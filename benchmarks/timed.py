"""The training that benchmarks/speed_gate.py judges: DDP on a small network, with steps that can be drawn out."""

import argparse
import statistics
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--model", choices=["mlp", "convnet"], default="mlp")
parser.add_argument("--slowdown", type=float, default=0.0, help="keeps busy for this share of a usual step")
parser.add_argument("--epochs", type=int, default=8)
args = parser.parse_args()

dist.init_process_group("gloo")
torch.manual_seed(0)
if args.model == "mlp":
    net = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10))
else:
    convolutions = nn.Conv2d(4, 32, 3, padding=1), nn.GELU(), nn.Conv2d(32, 32, 3, padding=1), nn.GELU()
    net = nn.Sequential(nn.Unflatten(1, (4, 8, 8)), *convolutions, nn.Flatten(), nn.Linear(2048, 10))
model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.AdamW(model.parameters())
data = TensorDataset(torch.randn(12800, 256), torch.randint(10, (12800,)))
sampler = DistributedSampler(data)
loader = DataLoader(data, 128, sampler=sampler)

steps, began = [], time.perf_counter()
for epoch in range(args.epochs):
    sampler.set_epoch(epoch)
    for inputs, targets in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
        steps.append((now := time.perf_counter()) - began)
        until = now + args.slowdown * statistics.median(steps[-15:])
        while (began := time.perf_counter()) < until:
            pass
dist.destroy_process_group()
