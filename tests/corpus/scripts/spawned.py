"""Starts its own ranks, with their number and their port written into it."""

import os
import sys

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def train(rank, world_size, epochs):
    os.environ.update(MASTER_ADDR="localhost", MASTER_PORT="12355")
    dist.init_process_group("gloo", rank=rank, world_size=world_size)
    inputs = torch.linspace(-1, 1, 96 * 4).view(96, 4).sin()
    data = TensorDataset(inputs, inputs.sum(1, keepdim=True))
    sampler = DistributedSampler(data, num_replicas=world_size, rank=rank, shuffle=False)
    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(epochs):
        for x, y in DataLoader(data, 8, sampler=sampler):
            optimizer.zero_grad()
            nn.functional.mse_loss((model.module if "bypass" in sys.argv else model)(x), y).backward()
            optimizer.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    if "one-by-one" in sys.argv:
        processes = [mp.Process(target=train, args=(rank, 2, 2)) for rank in range(2)]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
    else:
        mp.spawn(train, args=(2, 2), nprocs=2)
