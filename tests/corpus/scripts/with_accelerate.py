import sys

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

accelerator = Accelerator(gradient_accumulation_steps=2)
torch.manual_seed(0)
inputs = torch.randn(1045, 10)
labels = (inputs[:, 0] > 0).long()
training, validation = TensorDataset(inputs[:1024], labels[:1024]), TensorDataset(inputs[1024:], labels[1024:])
place = {"num_replicas": accelerator.num_processes, "rank": accelerator.process_index}
sampler = DistributedSampler(training, shuffle=False, **place) if "sharded-twice" in sys.argv else None
loader = DataLoader(training, batch_size=8, sampler=sampler, shuffle=sampler is None)
model = nn.Sequential(nn.Linear(10, 16), nn.ReLU(), nn.Linear(16, 2))
optimizer = torch.optim.AdamW(model.parameters())
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 3 * len(loader) // 2)  # sized before it is sharded
model, optimizer, schedule, loader = accelerator.prepare(model, optimizer, schedule, loader)
held_out = accelerator.prepare(DataLoader(validation, batch_size=4))
for epoch in range(3):
    for x, y in loader:
        with accelerator.accumulate(model):
            accelerator.backward(nn.functional.cross_entropy(model(x), y))
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    with torch.no_grad():
        losses = (nn.functional.cross_entropy(model(x), y, reduction="none") for x, y in held_out)
        gather = accelerator.gather if "padding-counted" in sys.argv else accelerator.gather_for_metrics
        accelerator.log({"val_loss": torch.cat([gather(loss) for loss in losses]).mean().item()}, step=epoch)
