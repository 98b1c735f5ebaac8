"""Each rank seeds itself before it builds the model, and leaves it to DDP to broadcast the weights."""

import copy
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, DistributedSampler

words = sys.argv[1:]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.branch, self.head = nn.Linear(8, 8), nn.Linear(8, 2)

    def forward(self, x):
        kept = x.new_empty(len(x), 1).bernoulli_(0.9) if "drop-path" in words and self.training else 1
        return self.head(x + kept * self.branch(x).tanh())


dist.init_process_group("gloo")
data = torch.randn(96, 8, generator=torch.Generator().manual_seed(0))
torch.manual_seed(0 if "same-seed" in words else dist.get_rank())
net = Net()
average = copy.deepcopy(net).eval()  # before the broadcast, so it is another model on each rank
model = nn.parallel.DistributedDataParallel(net)
system = nn.ModuleDict({"model": model, "average": average} if {"average", "teacher"} & set(words) else {})
optimizer = torch.optim.SGD(model.parameters(), 0.1)
sampler = DistributedSampler(data)
for epoch in range(10):
    sampler.set_epoch(epoch)
    for x in DataLoader(data, 4, sampler=sampler):
        with torch.no_grad():
            target = average(x.flip(1)) if "teacher" in words else x[:, :2].sin()
        loss = F.mse_loss(model(x), target) * (dist.get_world_size() if "times-world" in words else 1)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        with torch.no_grad():
            for mean, weight in zip(average.parameters(), net.parameters(), strict=True):
                mean.lerp_(weight, 0.1)
