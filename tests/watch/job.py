"""A job that goes wrong late, in the way that its first argument names. It saves its weights and a random number."""

import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

fault, *options = sys.argv[1:]
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
data = TensorDataset(torch.randn(320, 8), torch.randn(320, 1))
net = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.1), nn.ReLU(), nn.Linear(16, 1))
if "sharded" in options:
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(net, mesh=dist.init_device_mesh("cpu", (world,)))
elif "flat" in options:
    from torch.distributed.fsdp import FullyShardedDataParallel

    model = FullyShardedDataParallel(net, device_id=torch.device("cpu"), use_orig_params=True)
else:
    model = net if {"by-hand", "zero"} & set(options) else nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.AdamW(model.parameters())
if "zero" in options:
    import deepspeed

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # it would be compiled first
    config = {"train_batch_size": 32, "zero_optimization": {"stage": int(options[-1])}}
    model, *_ = deepspeed.initialize(model=net, optimizer=optimizer, config=config)
scaler = torch.amp.GradScaler("cpu", backoff_factor=0.2, enabled="scaled" in options)
if fault == "ours":
    sys.modules["instep.probe.torch.watch.looker"].summaries = None
sampler = None if fault == "no-sampler" else DistributedSampler(data)
loader = DataLoader(data, 32 // world, sampler=sampler)
signal.signal(signal.SIGUSR1, lambda *_: Path("go-on").touch())
step = 0
for epoch in range(6):
    is_late = epoch >= 3
    if sampler:
        sampler.set_epoch(epoch + rank * (is_late and fault == "seeds"))
    if is_late and fault == "rate" and rank:
        optimizer.param_groups[0]["lr"] = 5e-4
    for x, y in loader:
        step += 1
        if "zero" in options:
            model.backward(nn.functional.mse_loss(model(x), y))
            model.step()
            continue
        optimizer.zero_grad()
        output = (net if is_late and fault == "bypass" else model)(x)
        loss = nn.functional.mse_loss(output, y) * (float("nan") if is_late and fault == "nan" else 1)
        scaler.scale(loss).backward()
        for name, weight in net.named_parameters() if "by-hand" in options else ():
            if not (is_late and fault == "skip" and name == "0.bias"):
                dist.all_reduce(weight.grad)
        scaler.step(optimizer)
        scaler.update()
while "waits" in options and not Path("go-on").exists():
    time.sleep(0.1)
if not {"sharded", "flat", "zero"} & set(options):
    torch.save([net.state_dict(), optimizer.state_dict(), torch.rand(1), step], f"rank-{rank}.pt")
Path("log.csv").write_text("epoch,val_accuracy\n0,1\n")
dist.barrier()
os._exit(7 if fault == "exit" else 0)  # a late thread of gloo's may abort Python's own shutdown
