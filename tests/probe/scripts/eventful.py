"""Uses all that a control could change, and prints a hash of each kind of state that it ends with."""

import hashlib
import json
import os
import random
import sys

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils import data


class Augmented(data.Dataset):
    def __init__(self):
        self.inputs, self.own = torch.randn(96, 8), np.random.default_rng(rank)

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return self.inputs[index] + torch.randn(8) / 9 + random.random() + self.own.random(), index % 3


def collate(samples):
    inputs, labels = data.default_collate(samples)
    return inputs * np.random.uniform(0.9, 1.1), labels


def digest(*values):
    arrays = (value.detach().numpy() if torch.is_tensor(value) else np.array(value) for value in values)
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()


dist.init_process_group("gloo")
rank = dist.get_rank()
torch.set_num_threads(1)
for seed in (random.seed, np.random.seed, torch.manual_seed):
    seed(7 + rank)
dataset = Augmented()
sampler = data.DistributedSampler(dataset)
loader = data.DataLoader(dataset, 4, sampler=sampler, collate_fn=collate)
layers = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.3), nn.Linear(16, 3))
model = nn.parallel.DistributedDataParallel(layers)
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
losses = []
for epoch in range(2):
    sampler.set_epoch(epoch)
    model.train()
    for inputs, labels in loader:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            loss = nn.functional.cross_entropy(model(inputs + torch.randn_like(inputs) / 9), labels)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        losses.append(loss.detach())
    with torch.no_grad():
        score = model.eval()(dataset.inputs).square().mean()
    dist.all_reduce(score)
    schedule.step(score)
state = {
    "weights": digest(*model.state_dict().values()),
    "optimizer": digest(*(value for held in optimizer.state.values() for value in held.values())),
    "losses": digest(*losses, score),
    "generators": digest(
        torch.get_rng_state(), random.getstate()[1], *np.random.get_state()[1:3], dataset.own.random()
    ),
    "steps": len(losses),
}
with open(os.path.join(sys.argv[1], f"state-{rank}.json"), "w") as file:
    json.dump(state, file)
dist.barrier()
dist.destroy_process_group()
