"""Trains, evaluates after each epoch, and logs to TensorBoard. The first argument says how it evaluates."""

import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset

sys.modules["tensorboard.compat.notf"] = sys  # as where TensorFlow, which is slow to import, isn't installed
from torch.utils.tensorboard import SummaryWriter  # noqa: E402

style, held_out = sys.argv[1], int(sys.argv[2])
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
inputs = torch.randn(192 + held_out, 10)
labels = (inputs[:, 0] > 0).long()
training, validation = TensorDataset(inputs[:192], labels[:192]), TensorDataset(inputs[192:], labels[192:])
net = nn.Sequential(nn.Linear(10, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 2))
model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=10)
loader = DataLoader(training, 16, sampler=DistributedSampler(training, shuffle=False))
if style in ("exact", "plateau"):
    held_out_loader = DataLoader(Subset(validation, range(rank, held_out, world)), 4)
elif style == "on-rank-0":
    held_out_loader = DataLoader(validation, 4)
else:
    held_out_loader = DataLoader(validation, 4, sampler=DistributedSampler(validation, shuffle=False))
writer = SummaryWriter("runs") if rank == 0 else None


@torch.no_grad()
def evaluate():
    net.eval()
    totals = torch.zeros(2)
    for x, y in held_out_loader:
        loss = F.cross_entropy(net(x), y)
        totals += torch.tensor([loss, 1] if style == "mean-of-batches" else [loss * len(y), len(y)])
    net.train()
    own = totals[0] / totals[1]
    if style not in ("not-reduced", "on-rank-0"):
        dist.all_reduce(totals)
    return (own if style == "reduced-and-ignored" else totals[0] / totals[1]), own


for epoch in range(10):
    began = time.perf_counter()
    for x, y in loader:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
    if style != "on-rank-0" or rank == 0:
        figure, own_figure = evaluate()
    if style == "plateau":
        plateau.step(own_figure)
    if writer:
        writer.add_scalar("loss", loss, epoch)
        writer.add_scalar("val_loss", figure, epoch)
        writer.add_scalar("wall", time.perf_counter() - began, epoch)
