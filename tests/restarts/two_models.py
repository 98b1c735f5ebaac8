"""A healthy GAN with no DataLoader, a compiled generator, ZeRO and an average of the weights. It saves everything."""

import copy
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.functional import softplus
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
data = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))
generator = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Dropout(0.1), nn.Linear(8, 4))
critic = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
generate = torch.compile(DistributedDataParallel(generator), backend="aot_eager")
criticize = DistributedDataParallel(critic)
average = copy.deepcopy(generator)
of_critic = ZeroRedundancyOptimizer(critic.parameters(), torch.optim.Adam, lr=0.01)
of_generator = torch.optim.SGD(generator.parameters(), 0.1, momentum=0.9)
parts = dict(generator=generator, critic=critic, of_critic=of_critic, of_generator=of_generator)  # noqa: C408

start = 0
if os.path.exists("state.pt"):
    saved = torch.load("state.pt")
    start = saved["step"]
    for name, part in parts.items():
        part.load_state_dict(saved[name])
    torch.set_rng_state(torch.load(f"random-{dist.get_rank()}.pt"))

for step in range(start, 8):
    real, fake = data[torch.randint(64, (8,))], generate(torch.randn(8, 2))
    of_critic.zero_grad()
    scores = criticize(torch.cat([real, fake.detach()]))
    (softplus(-scores[:8]) + softplus(scores[8:])).mean().backward()
    of_critic.step()
    of_generator.zero_grad()
    softplus(-criticize(fake)).mean().backward()
    of_generator.step()
    for slow, fast in zip(average.parameters(), generator.parameters(), strict=True):
        slow.data.lerp_(fast.data, 0.1)
    if step % 3 == 2:
        of_critic.consolidate_state_dict()
        torch.save(torch.get_rng_state(), f"random-{dist.get_rank()}.pt")
        if dist.get_rank() == 0:
            torch.save({"step": step + 1, **{name: part.state_dict() for name, part in parts.items()}}, "state.pt")
if dist.get_rank() == 0:
    torch.save(generator, "generator.pt")
    torch.save(average.state_dict(), "average.pt")
dist.destroy_process_group()
