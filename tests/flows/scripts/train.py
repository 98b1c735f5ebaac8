"""A small DDP training whose options plant what the suite's checks must find."""

import argparse
import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def train(*, lr=0.1, epochs=3, batch=8, pause=0.0, nan_at=-1, crash_at=-1, checkpoint=None, summed=False):
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    inputs = torch.randn(128, 8)
    data = TensorDataset(inputs, (inputs[:, 0] + inputs[:, 1] > 0).long())
    sampler = DistributedSampler(data)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2))
    first = step = 0
    if checkpoint and os.path.exists(checkpoint):
        first, weights = torch.load(checkpoint)
        model.load_state_dict(weights)
    wrapped = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    rows = ["epoch,val_accuracy"]
    for epoch in range(first, epochs):
        sampler.set_epoch(epoch)
        for x, y in DataLoader(data, batch_size=batch, sampler=sampler):
            if step == crash_at and dist.get_rank() == 1:
                raise KeyError("no such label")
            loss = nn.functional.cross_entropy(wrapped(x), y) * (float("nan") if step == nan_at else 1)
            optimizer.zero_grad()
            loss.backward()
            for parameter in model.parameters() if summed else ():
                dist.all_reduce(parameter.grad)
            optimizer.step()
            time.sleep(pause)
            step += 1
        with torch.no_grad():
            rows.append(f"{epoch},{(model(inputs).argmax(1) == data.tensors[1]).float().mean().item()}")
        if checkpoint and dist.get_rank() == 0:
            torch.save((epoch + 1, model.state_dict()), checkpoint)
    if dist.get_rank() == 0:
        with open("log.csv", "w") as file:
            file.write("\n".join(rows) + "\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(argument_default=argparse.SUPPRESS)
    for name, kind in {"lr": float, "pause": float, "nan-at": int, "crash-at": int, "checkpoint": str}.items():
        parser.add_argument(f"--{name}", type=kind)
    parser.add_argument("--summed", action="store_true")
    train(**vars(parser.parse_args()))
