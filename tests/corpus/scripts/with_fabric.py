"""Written for `fabric run`: it never calls launch()."""

import torch
from lightning.fabric import Fabric
from torch import nn
from torch.utils.data import DataLoader

fabric = Fabric()
fabric.seed_everything(0)
model = nn.Linear(4, 1)
model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.1))
loader = fabric.setup_dataloaders(DataLoader(torch.randn(64, 4), batch_size=8, shuffle=True))
for _ in range(2):
    for x in loader:
        optimizer.zero_grad()
        fabric.backward(model(x).square().mean())
        optimizer.step()
