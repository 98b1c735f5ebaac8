"""A DDP script with one mistake, for `instep demo`. It runs without an error, and its loss goes down."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 32), nn.ReLU())
        self.head = nn.Linear(32, 2)

    def forward(self, x):
        return self.head(self.encoder(x))


dist.init_process_group("gloo")
torch.manual_seed(0)
points = torch.randn(1024, 16)
data = TensorDataset(points, (points.sum(1) > 0).long())
sampler = DistributedSampler(data)
model = nn.parallel.DistributedDataParallel(Net())
optimizer = torch.optim.AdamW(model.parameters())
torch.manual_seed(1 + dist.get_rank())
for epoch in range(5):
    sampler.set_epoch(epoch)
    for x, y in DataLoader(data, batch_size=32, sampler=sampler):
        logits = model(x) if "--fixed" in sys.argv else model.module(x)
        optimizer.zero_grad()
        nn.functional.cross_entropy(logits, y).backward()
        optimizer.step()
dist.destroy_process_group()
