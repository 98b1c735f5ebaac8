"""A small DDP classifier that writes a CSV log. Its options put faults in."""

import argparse
import csv
import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--lr", type=float, default=0.2)
parser.add_argument("--sleep", type=float, default=0.0)
parser.add_argument("--dropout", type=float, default=0.0)
parser.add_argument("--instancenorm", action="store_true")
parser.add_argument("--smoothing", type=float, default=0.0)
parser.add_argument("--nan-at", type=int)
parser.add_argument("--width", type=int, default=32)
parser.add_argument("--log", default="log.csv")
options = parser.parse_args()

dist.init_process_group("gloo")
points = torch.randint(-100, 101, (640, 8), generator=torch.Generator().manual_seed(1)) / 50
labels = (points[:, :4].sum(1) > points[:, 4:].sum(1)).long()
train, held_out = TensorDataset(points[:512], labels[:512]), TensorDataset(points[512:], labels[512:])
sampler = DistributedSampler(train)
loader = DataLoader(train, batch_size=16, sampler=sampler)
width = options.width
layers = [nn.Linear(8, width), nn.ReLU(), nn.Dropout(options.dropout), nn.Linear(width, width), nn.ReLU()]
if options.instancenorm:
    layers[:0] = [nn.Unflatten(1, (2, 4)), nn.InstanceNorm1d(2, momentum=1.0, track_running_stats=True), nn.Flatten()]
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers, nn.Linear(width, 2)))
optimizer = torch.optim.SGD(model.parameters(), lr=options.lr)

rows, step = [], 0
for epoch in range(options.epochs):
    sampler.set_epoch(epoch)
    model.train()
    for inputs, targets in loader:
        loss = nn.functional.cross_entropy(model(inputs), targets, label_smoothing=options.smoothing)
        if step == options.nan_at:
            loss = loss * float("nan")
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        time.sleep(options.sleep)
        step += 1
    model.eval()
    with torch.no_grad():
        right = sum((model.module(x).argmax(1) == y).sum().item() for x, y in DataLoader(held_out, batch_size=64))
    rows.append((epoch, loss.item(), right / len(held_out), time.time()))
    print(f"epoch {epoch}: score {rows[-1][2]:.4f}")

if int(os.environ["RANK"]) == 0:
    with open(options.log, "w", newline="") as file:
        csv.writer(file).writerows([("epoch", "loss", "val_accuracy", "time"), *rows])
dist.destroy_process_group()
