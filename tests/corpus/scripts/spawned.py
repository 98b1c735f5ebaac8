"""Starts its own ranks, with their number and their port written into it."""

import argparse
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
            loss = nn.functional.mse_loss((model.module if "bypass" in sys.argv else model)(x), y)
            (loss * world_size if "times-world" in sys.argv else loss).backward()
            optimizer.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--copies", type=int, default=2)
    options = parser.parse_known_args()[0]
    if "one-by-one" in sys.argv:
        count = options.copies if "by-option" in sys.argv else 2
        processes = [mp.Process(target=train, args=(rank, count, options.epochs)) for rank in range(count)]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
    elif "alone-in-the-parent" in sys.argv and torch.cuda.device_count() == 1:
        torch.manual_seed(7)  # no spawned rank inherits this
        train(0, 1, 2)
    else:
        mp.spawn(train, args=(2, 2), nprocs=2)
