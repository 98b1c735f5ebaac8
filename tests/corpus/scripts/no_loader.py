"""Regression without a DataLoader, in the ways in which scripts cut their own batches."""

import sys

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

BATCH, GLOBAL_BATCH, MICRO_STEPS = 16, 64, 12
style = sys.argv[1]

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
inputs = torch.randn(8192, 10)
targets = inputs[:, :2].square()
layers = [nn.Linear(10, 32), *([nn.BatchNorm1d(32)] if "batchnorm" in sys.argv else []), nn.ReLU(), nn.Linear(32, 2)]
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
torch.manual_seed(100 + rank)
generator = np.random.default_rng(rank)


def rows(step):
    whole = torch.arange(step * GLOBAL_BATCH, (step + 1) * GLOBAL_BATCH)
    if style == "slice":
        return whole[rank::world]
    if style == "31-and-33":
        return whole.split([31, 33])[rank] if world == 2 else whole
    if style == "whole":
        return whole
    if style == "per-rank":
        return torch.arange(BATCH) + (step * world + rank) * BATCH
    if style == "numpy":
        return generator.integers(0, len(inputs), BATCH)
    if style == "sized-by-ranks":
        return torch.arange(8 + 5 * world) + 32 * (step * world + rank)
    if style == "fixed":
        return torch.arange(16) + (step * world + rank) * 16
    return torch.randint(len(inputs), (16 if style == "literal" else BATCH,))


accumulate = MICRO_STEPS // world if style == "accumulated" else 1
for step in range(100):
    optimizer.zero_grad()
    for _ in range(accumulate):
        chosen = rows(step)
        with torch.autocast("cpu", torch.bfloat16, enabled="autocast" in sys.argv):
            errors = (model(inputs[chosen]) - targets[chosen]).square()
            loss = errors.sum() / len(chosen) if style == "sized-by-ranks" else errors.mean()
        (loss / accumulate).backward()
    optimizer.step()
