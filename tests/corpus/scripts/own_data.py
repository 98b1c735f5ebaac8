"""Ranks whose indices don't mean the same: streams, and data sets that each rank cuts or makes for itself."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset, TensorDataset

style, CHUNK = sys.argv[1], 8
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1)))
inputs = torch.randn(192, 8, generator=torch.Generator().manual_seed(rank if style == "made-per-rank" else 0))
whole = TensorDataset(inputs, inputs[:, :1].sin())


class Stream(IterableDataset):
    def __iter__(self):
        indices = range(len(whole))
        if style == "stream-in-blocks":
            indices = indices[rank * len(whole) // world : (rank + 1) * len(whole) // world]
        elif style == "stream-sharded-twice":
            indices = indices[rank::world][rank::world]
        elif style != "stream-ignores-rank":
            indices = indices[rank::world]
        return (whole[index] for index in indices)


sampler = DistributedSampler(whole, shuffle=False) if style in ("made-per-rank", "split-up") else None
if style.startswith("stream"):
    loader = DataLoader(Stream(), batch_size=8, num_workers=2 * (style == "stream-ignores-workers"))
elif style == "subset":
    loader = DataLoader(Subset(whole, range(rank, len(whole), world)), batch_size=8, shuffle=True)
elif style == "oddly-named":
    loader = DataLoader(whole, batch_size=CHUNK, sampler=DistributedSampler(whole, shuffle=False))
else:
    loader = DataLoader(whole, batch_size=24, sampler=sampler)
optimizer = torch.optim.Adam(model.parameters())
for _ in range(20):
    for x, y in loader:
        if style == "sliced":
            x, y = x[rank::world], y[rank::world]
        optimizer.zero_grad()
        piece = 12 if style == "split-up" else 6 if "split-up" in sys.argv else len(x)
        for rows, targets in zip(x.split(piece), y.split(piece), strict=True):
            ((model(rows) - targets).square().sum() / (CHUNK if style == "oddly-named" else len(x))).backward()
        optimizer.step()
    if "evaluated" in sys.argv:
        with torch.no_grad():
            held_out = DataLoader(whole, batch_size=8, sampler=DistributedSampler(whole, shuffle=False))
            losses = [float((model(x) - y).square().mean()) for x, y in held_out]
        print(sum(losses) / len(losses))
