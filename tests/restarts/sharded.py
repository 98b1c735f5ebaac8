"""A model that is spread over ranks, and resumes by itself: sharded.py LAYOUT FORMAT [FAULTS AND FEATURES].

Layouts: fsdp2, tensor, mesh (both), fsdp1, pipeline, sent (a pipeline by hand), by-hand (cut layers),
zero1, zero2, zero3, ddp.
Formats: dcp, full (one file), ranks (a file for each), engine (DeepSpeed's).
"""

import copy
import glob
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

layout, form = sys.argv[1:3]
has = set(sys.argv[3:]).__contains__
dist.init_process_group("nccl" if layout == "fsdp1" or form == "engine" else "gloo")
rank, world = dist.get_rank(), dist.get_world_size()
is_last = rank == world - 1
is_plain = form == "ranks" and layout != "fsdp1"  # the model's own state_dict will do
torch.manual_seed(0)
data = TensorDataset(torch.randn(96, 6), torch.randint(3, (96,)))


class Sum(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        dist.all_reduce(x := x.clone())
        return x

    @staticmethod
    def backward(_, gradient):
        return gradient


class Net(nn.Module):
    def __init__(self, width=12):
        super().__init__()
        self.up, self.down = nn.Linear(6, width), nn.Linear(width, 3, bias=False)
        self.norm = nn.BatchNorm1d(width) if has("batchnorm") else nn.Identity()
        self.temperature = 1.0

    def forward(self, x):
        assert self.training or not has("only-trains")
        if self.up is not None:
            x = nn.functional.dropout(self.norm(self.up(x)).tanh(), 0.1, self.training)
        if self.down is not None:
            x = self.down(x) / self.temperature
        return Sum.apply(x) if layout == "by-hand" else x


if layout == "by-hand":
    torch.manual_seed(rank)
model = net = Net(12 // world if layout == "by-hand" else 12)
schedule = None
replicas = (1, 0) if layout in ("tensor", "pipeline", "sent", "by-hand") else (world, rank)
if layout in ("fsdp2", "tensor", "mesh"):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    across = {"fsdp2": 1, "tensor": world, "mesh": 2}[layout]
    mesh = dist.init_device_mesh("cpu", (world // across, across), mesh_dim_names=("dp", "tp"))
    replicas = (world // across, mesh.get_local_rank("dp"))
    if layout != "fsdp2":
        parallelize_module(net, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    for module in () if layout == "tensor" else (net.up, net):
        fully_shard(module, mesh=mesh["dp"])
elif layout == "fsdp1":
    from torch.distributed.fsdp import FullyShardedDataParallel

    options = {"device_id": int(os.environ["LOCAL_RANK"]), "use_orig_params": has("original")}
    net.down = FullyShardedDataParallel(net.down, **options)
    model = FullyShardedDataParallel(net, **options)
elif layout in ("pipeline", "sent") and world > 1:
    if is_last:
        net.up = net.norm = None
    else:
        net.down = None
    if layout == "pipeline":
        from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

        schedule = ScheduleGPipe(PipelineStage(net, rank, 2, torch.device("cpu")), 2, nn.functional.cross_entropy)
elif layout == "ddp":
    model = nn.parallel.DistributedDataParallel(net)

optimizer = torch.optim.Adam(model.parameters(), 0.01)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5, 0.5)
if form == "engine":
    import deepspeed

    zero = {"stage": int(layout[-1]), "stage3_param_persistence_threshold": 20}
    config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": zero, "bf16": {"enabled": has("bfloat16")}}
    model, *_ = deepspeed.initialize(model=net, optimizer=optimizer, lr_scheduler=scheduler, config=config)
elif not is_plain:
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

    how = StateDictOptions(full_state_dict=form == "full", flatten_optimizer_state_dict=layout == "pipeline")


def state(step):
    if is_plain:
        weights, moments = model.state_dict(), optimizer.state_dict()
    else:
        weights, moments = get_state_dict(model, optimizer, options=how)
    return {"model": weights, "optimizer": moments, "scheduler": scheduler.state_dict(), "step": step}


def save(step):
    if form == "engine":
        model.save_checkpoint("saved", client_state={"step": step})
    elif form == "dcp" and has("async"):
        dcp.async_save(state(step), checkpoint_id="saved", process_group=dist.new_group())
    elif form == "dcp":
        dcp.save(state(step), checkpoint_id="saved")
    elif form == "full":
        if (whole := state(step)) and rank == 0:
            torch.save(whole, "saved.pt")
    elif rank == 0 or not has("rank-0-saves"):
        torch.save(state(step), f"saved-{rank}.pt")
        if has("twice"):
            os.rename(f"saved-{rank}.pt", f"saved-{rank}-at-{step}.pt")


def load():
    if form == "engine":
        return model.load_checkpoint("saved", load_optimizer_states=not has("no-optimizer"))[1]["step"]
    fresh = state(0)
    if form == "dcp":
        dcp.load(saved := copy.deepcopy(fresh), checkpoint_id="saved")
    else:
        saved = torch.load("saved.pt" if form == "full" else f"saved-{rank}.pt", weights_only=False)
    for part in ("model", "optimizer"):
        if has(f"no-{part}") or (has(f"last-loses-{part}") and is_last):
            saved[part] = fresh[part]
    if is_plain:
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
    else:
        set_state_dict(
            model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"], options=how
        )
    if not has("no-scheduler"):
        scheduler.load_state_dict(saved["scheduler"])
    return saved["step"]


def through_both_stages(x, y):
    between = torch.empty(4, 12)
    if is_last:
        dist.recv(between, 0)
        nn.functional.cross_entropy(model(between.requires_grad_()), y).backward()
        dist.send(between.grad, 0)
    else:
        dist.send((output := model(x)).detach(), 1)
        dist.recv(between, 1)
        output.backward(between)


done = load() if glob.glob("saved*") else 0
for step, (x, y) in zip(range(7), DataLoader(data, 4, sampler=DistributedSampler(data, *replicas)), strict=False):
    if step < done:
        continue
    if has("anneal"):
        net.temperature *= 2
    if form == "engine":
        model.backward(nn.functional.cross_entropy(model(x.bfloat16() if has("bfloat16") else x), y))
        model.step()
    else:
        if schedule:
            schedule.step(target=y) if is_last else schedule.step(x)
        elif layout == "sent":
            through_both_stages(x, y)
        else:
            nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    if step == 2 or (step == 4 and has("twice")):
        save(step + 1)
dist.barrier()
if has("file-lost") and rank == 0:
    os.remove(max(glob.glob("saved-*.pt") + glob.glob("saved/*.distcp") + glob.glob("saved/*/*optim_states.pt")))
dist.destroy_process_group()
