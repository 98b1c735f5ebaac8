"""Evaluates 21 samples (or as many as it is told) with `padded` means or with the `evaluator`."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from instep import Evaluator, report
from instep.metrics import sync

how, samples = sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 21
dist.init_process_group("gloo")
torch.manual_seed(0)
training, validation = (TensorDataset(torch.randn(count, 6), torch.randn(count, 1)) for count in (48, samples))
sampler = DistributedSampler(training)
loader = DataLoader(training, 8, sampler=sampler)
val_loader = DataLoader(validation, 4, sampler=DistributedSampler(validation, shuffle=False))
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 1)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
evaluator = Evaluator(val_loader, lambda x, y: report({"val_loss": nn.functional.mse_loss(model(x), y)}))

for epoch in range(3):
    sampler.set_epoch(epoch)
    for x, y in loader:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()
    if how == "evaluator":
        evaluator()
    else:
        with torch.no_grad():
            errors = torch.cat([(model(x) - y).square() for x, y in val_loader])
        total, count = sync((errors.sum(), len(errors)))
        report({"val_loss": total / count})
dist.destroy_process_group()
