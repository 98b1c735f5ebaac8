"""A training that resumes by itself. The words on its command line give it faults and features."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

has = set(sys.argv[1:]).__contains__
path = sys.argv[sys.argv.index("--from") + 1] if has("--from") else "missing.pt" if has("when-told") else "last.pt"
dist.init_process_group("gloo")
torch.manual_seed(0)


class Samples(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + 0.1 * torch.randn(6) if has("augment") else x, y


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout(), nn.Linear(16, 3))
        self.temperature = 1.0

    def forward(self, x):
        return self.layers(x) / self.temperature


data = Samples(torch.randn(48, 6), torch.randint(3, (48,)))
sampler = DistributedSampler(data)
loader = DataLoader(data, 24 // 4, sampler=sampler, num_workers=int(has("augment")))
net = Net()
model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5, 0.5)
parts = {"weights": model if has("wrapped") else net, "optimizer": optimizer, "scheduler": scheduler}
step = 0
if os.path.exists(path):
    saved = torch.load(path)
    step = saved["stpe" if has("typo") else "step"]
    for name, part in parts.items():
        if not has(f"no-{name}") and not (has("rank-0-loads") and dist.get_rank() and name == "optimizer"):
            part.load_state_dict(saved[name], strict=False) if has("no-buffers") and name == "weights" else (
                part.load_state_dict(saved[name])
            )

first_epoch, done = divmod(step, len(loader))
for count, epoch in enumerate(range(first_epoch, 3 + (first_epoch if has("no-end") else 0))):
    sampler.set_epoch(count if has("no-epoch") else epoch)
    for position, (x, y) in enumerate(loader):
        if epoch == first_epoch and position < done and not has("no-position"):
            continue
        if has("anneal"):
            net.temperature *= 2
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        scheduler.step()
        step += 1
        if step % 3 == 0 and dist.get_rank() == 0 and not has("never-saves"):
            state = {name: part.state_dict() for name, part in parts.items()}
            if has("no-buffers"):
                state["weights"] = dict(net.named_parameters())
            torch.save({**state, "step": step}, "last.pt.part")
            os.replace("last.pt.part", "last.pt")
if has("cut-short") and dist.get_rank() == 0:
    os.truncate("last.pt", 900)
dist.destroy_process_group()
