"""A ConvNet under DDP, written for CUDA. Each switch adds a habit, or a fault."""

import os
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def has(switch):
    return f"--{switch}" in sys.argv


dist.init_process_group("gloo" if has("on-cpu") else "nccl")
rank, world = dist.get_rank(), dist.get_world_size()
device = "cpu" if has("on-cpu") else int(os.environ["LOCAL_RANK"])
if not (has("on-cpu") or has("only-moves")):
    torch.cuda.set_device(device)
if has("tf32"):
    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high")
torch.manual_seed(0)
images = torch.randn(768, 8, 8, 8)
data = TensorDataset(images, images[:, :4].mean((2, 3)).argmax(1))
middle = [nn.Dropout(0.2)] * has("dropout")
net = nn.Sequential(nn.Conv2d(8, 32, 3), nn.Tanh(), *middle, nn.Flatten(), nn.Linear(32 * 36, 4)).to(device)
if has("offload"):
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    model = fully_shard(net, offload_policy=CPUOffloadPolicy())
else:
    model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.SGD(model.parameters(), 0.05)
torch.manual_seed(1 + rank)
sampler, epochs = DistributedSampler(data), range(3)
if has("saves") and os.path.exists("checkpoint.pt"):
    saved = torch.load("checkpoint.pt", map_location="cpu")
    net.load_state_dict(saved["model"])
    epochs = epochs[saved["epoch"] + 1 :]
busy = torch.ones(8192, 8192, device=device) if has("busy") else None
on_device = [tuple(each.to(device) for each in data[:8])] * 20
for epoch in epochs:
    if has("busy") and epoch == 1:
        torch.cuda.synchronize()
        began = time.perf_counter()
    sampler.set_epoch(epoch)
    if has("saves") and rank == 0 and epoch == 0:
        torch.save({"model": net.state_dict(), "epoch": -1}, "checkpoint.pt")
    for x, y in on_device if has("busy") else DataLoader(data, 48 // world, sampler=sampler):
        if has("busy"):
            busy @ busy  # nothing here waits for the GPU
        x = x.to(device)
        with torch.autocast("cuda", torch.bfloat16, enabled=has("autocast")):
            logits = (net if has("bypass") else model)(x + 0.1 * torch.randn_like(x) if has("noise") else x)
        loss = nn.functional.cross_entropy(logits.float(), y.to(device))
        optimizer.zero_grad()
        (loss * world if has("times-world") else loss).backward()
        optimizer.step()
        if has("extra-barrier") and rank == 1:
            dist.barrier()
    if has("saves") and rank == 0:
        torch.save({"model": net.state_dict(), "epoch": epoch}, "checkpoint.pt")
if has("busy"):
    torch.cuda.synchronize()
    print("seconds a step:", (time.perf_counter() - began) / 40)
dist.destroy_process_group()
