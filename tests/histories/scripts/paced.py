"""DDP with steps whose time is slept, so that it is known. Each option is the milliseconds of one phase."""

import argparse
import hashlib
import os
import socket
import threading
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

parser = argparse.ArgumentParser()
for phase in ("data", "forward", "backward", "optimizer", "logging", "pause"):
    parser.add_argument(f"--{phase}", type=float, default=0)
parser.add_argument("--on-rank", type=int, help="the others only sleep in the backward pass")
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--spinning-thread", action="store_true")
parser.add_argument("--workers", type=int, default=0)
parser.add_argument("--exclusive", help="the name of a socket to hold, so that two of these can't live together")
options = parser.parse_args()


def sleep(phase):
    if phase == "backward" or options.on_rank in (None, dist.get_rank()):
        time.sleep(getattr(options, phase) / 1000)


class Samples(Dataset):
    def __len__(self):
        return options.steps * int(os.environ["WORLD_SIZE"])

    def __getitem__(self, index):
        sleep("data")
        return torch.full((4,), index / 100)


def spin():
    while True:
        hashlib.sha256(bytes(2**20))


if options.spinning_thread:
    threading.Thread(target=spin, daemon=True).start()
if options.exclusive:
    (held := socket.socket(socket.AF_UNIX)).bind(f"\0{options.exclusive}")
dist.init_process_group("gloo")
net = nn.Linear(4, 1)
net.register_forward_hook(lambda *_: sleep("forward"))
model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
ahead = {"num_workers": options.workers, "prefetch_factor": 8} if options.workers else {}
for _ in range(options.epochs):
    for inputs in DataLoader(Samples(), sampler=DistributedSampler(Samples()), **ahead):
        outputs = model(inputs)
        outputs.register_hook(lambda _: sleep("backward"))
        outputs.square().mean().backward()
        sleep("optimizer")
        optimizer.step()
        optimizer.zero_grad()
        sleep("logging")
    sleep("pause")
dist.destroy_process_group()
