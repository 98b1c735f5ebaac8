"""An image classifier under DDP. Options change how it trains; --fault plants a mistake."""

import argparse
import contextlib
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="mlp")
parser.add_argument("--optimizer", default="adamw")
parser.add_argument("--samples", type=int, default=256)
parser.add_argument("--batch-size", type=int, default=16)
parser.add_argument("--epochs", type=int, default=100)
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--workers", type=int, default=0)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--with", dest="features", nargs="*", default=[])
parser.add_argument("--fault", nargs="*", default=[])
args = parser.parse_args()
features, fault = args.features, args.fault


class Images(Dataset):
    def __init__(self):
        self.pool = torch.randn(1024, 3, 8, 8, generator=torch.Generator().manual_seed(args.seed))

    def __len__(self):
        return args.samples

    def __getitem__(self, index):
        image = self.pool[index % 1024] + index // 1024 * 1e-3
        if "augmentation" in features:
            image = image + 0.1 * torch.randn_like(image)
        return image, int(image[0].mean() > 0) + 2 * int(image[1].mean() > 0)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        convolve = [nn.Conv2d(width, width, 3, padding=1) for _ in range(2)]
        self.body = nn.Sequential(convolve[0], nn.BatchNorm2d(width), nn.ReLU(True), convolve[1], nn.BatchNorm2d(width))

    def forward(self, x):
        return F.relu(x + self.body(x))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        layers = {
            "mlp": lambda: [nn.Flatten(), nn.Linear(192, 64), nn.ReLU(), nn.Linear(64, 32), nn.Tanh()],
            "dropout": lambda: [nn.Flatten(), nn.Linear(192, 32), nn.GELU(), nn.Dropout(0.3)],
            "lazy": lambda: [nn.Flatten(), nn.LazyLinear(32), nn.LazyBatchNorm1d(), nn.Tanh()],
            "instancenorm": lambda: [
                nn.Conv2d(3, 2, 5),
                nn.InstanceNorm2d(2, affine=True, track_running_stats=True),
                nn.Flatten(),
            ],
            "convnet": lambda: [
                nn.Conv2d(3, 8, 3, padding=1),
                nn.BatchNorm2d(8),
                nn.ReLU(),
                nn.MaxPool2d(4),
                nn.Flatten(),
            ],
            "resnet": lambda: [
                nn.Conv2d(3, 32, 3),
                *(Block(32) for _ in range(8)),
                nn.AdaptiveAvgPool2d(1),
                nn.Flatten(),
            ],
            "deep": lambda: [nn.Flatten(), *(m for _ in range(20) for m in (he(192, 192), nn.ReLU())), he(192, 32)],
        }
        self.encoder = nn.Sequential(*layers[args.model]())
        self.head = nn.Linear(32, 4)
        self.spare = nn.Linear(32, 4) if "unused" in features else None
        self.register_buffer("centre", torch.zeros(32))
        if "zero-init" in features:
            nn.init.zeros_(self.head.weight)

    def forward(self, x):
        hidden = self.encoder(x)
        if "running-centre" in fault or "running-centre" in features:
            mean = hidden.detach().mean(0)
            if "running-centre" in features:
                dist.all_reduce(mean)
                mean /= world
            self.centre.lerp_(mean, 0.1)
        return self.head(hidden)


def he(inputs, outputs):
    layer = nn.Linear(inputs, outputs)
    nn.init.kaiming_normal_(layer.weight)
    return layer


def all_reduce_gradients():
    for parameter in net.parameters():
        dist.all_reduce(parameter.grad)
        parameter.grad /= 1 if "sum-not-mean" in fault else world


if "two-gpus" in features and torch.cuda.device_count() < 2:
    raise SystemExit("This needs two GPUs.")
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
if "unseeded" not in features:
    torch.manual_seed(
        time.time_ns() if "clock-seed" in features else args.seed + (world if "seed-by-world" in fault else 0)
    )
net = Net()
if args.model == "lazy":
    net(torch.randn(2, 3, 8, 8))
if "trial-call" in features:
    with torch.no_grad():
        net(torch.randn(4, 3, 8, 8))
if "frozen" in features:
    net.encoder[1].requires_grad_(False)
if "channels-last" in features:
    net = net.to(memory_format=torch.channels_last)
if "bfloat16-weights" in features:
    net = net.to(torch.bfloat16)
if "sync-batchnorm" in features:
    net = nn.SyncBatchNorm.convert_sync_batchnorm(net)
parameters = list(net.parameters())
if "stale-optimizer" in fault:
    net.head = nn.Linear(32, 4)
if "fsdp" in features:
    from torch.distributed.fsdp import fully_shard

    fully_shard(net.encoder)
    model = fully_shard(net)
    if "late-init" in features:
        net.to_empty(device="cpu").centre.zero_()
        for layer in (net.encoder[1], net.encoder[3], net.head):
            layer.reset_parameters()
elif "by-hand" in features:
    model = net
else:
    model = DistributedDataParallel(net, find_unused_parameters="unused" in features or "swapped" in fault)
if "swapped" in fault:
    net.head.weight = nn.Parameter(net.head.weight.detach().clone())
if "stale-optimizer" not in fault:
    parameters = list(net.parameters())
if "one-percent" in fault and world > 1:
    net.head.weight.register_hook(lambda gradient: gradient * 1.01)
if "noisy-backward" in fault and world > 1:
    net.head.weight.register_hook(lambda gradient: gradient + 0.01 * gradient.flip(0, 1))
if "compile" in features:
    model = torch.compile(model, backend="aot_eager")
if "inductor" in features:
    model = torch.compile(model)

rate = 0.01 * (world if "scaled-rate" in features else 1)
decay = 0.01 * (100 * world if "decay-by-world" in fault else 1)
optimizers = {
    "adamw": lambda: torch.optim.AdamW(parameters, rate / 10, weight_decay=decay),
    "sgd": lambda: torch.optim.SGD(parameters, rate, momentum=0.9, nesterov=True),
    "slow-sgd": lambda: torch.optim.SGD(parameters, 1e-5),
    "rmsprop": lambda: torch.optim.RMSprop(parameters, rate / 10),
    "muon": lambda: torch.optim.Muon([p for p in parameters if p.dim() == 2], rate),
    "lbfgs": lambda: torch.optim.LBFGS(parameters),
    "zero": lambda: torch.distributed.optim.ZeroRedundancyOptimizer(parameters, torch.optim.Adam, lr=rate / 10),
}
if args.optimizer == "zero":
    import torch.distributed.optim
optimizer = optimizers[args.optimizer]()
scaler = torch.amp.GradScaler("cpu", enabled="scaler" in features)

dataset = Images()
if "split" in features:
    dataset = torch.utils.data.random_split(dataset, [0.75, 0.25])[0]
batch_size = args.batch_size // world if "global-batch" in features else args.batch_size
accumulate = args.accumulate // world if "divided-accumulation" in features else args.accumulate
sampler = DistributedSampler(dataset, seed=rank if "seed-by-rank" in fault else 0, drop_last="drop-last" in features)
if "sharded-twice" in fault:
    sampler = list(sampler)[rank::world]
if "uneven-shards" in fault or "uneven-last-batch" in features:
    sampler = range(rank, len(dataset), world)
if "no-sampler" in fault or ("shuffle-when-alone" in features and world == 1):
    sampler = None
loader = DataLoader(dataset, batch_size, sampler=sampler, shuffle=sampler is None, num_workers=args.workers)
total = 10 * args.samples // (args.batch_size * world) if "schedule-by-samples" in features else 200
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / total))

step = 0
for epoch in range(args.epochs):
    if isinstance(sampler, DistributedSampler) and "no-set-epoch" not in fault:
        sampler.set_epoch(epoch)
    for number, (images, labels) in enumerate(loader):
        last = (number + 1) % accumulate == 0 or number + 1 == len(loader)
        quiet = (not last and "no-sync" in features) or "always-no-sync" in fault
        with model.no_sync() if quiet else contextlib.nullcontext():
            with torch.autocast("cpu", torch.bfloat16, enabled="autocast" in features):
                logits = (net if "bypass" in fault else model)(images.to(parameters[0].dtype))
                loss = F.cross_entropy(logits, labels) / accumulate
            if "summed-loss" in features:
                loss = F.cross_entropy(logits, labels, reduction="sum") / args.batch_size
            if "sum-over-ranks" in features:
                loss = F.cross_entropy(logits, labels, reduction="sum") * world
            if "times-world" in fault:
                loss = loss * world
            if "accumulation-twice" in fault:
                loss = loss / accumulate
            if "penalty-per-rank" in fault:
                loss = loss + 0.01 * world * net.head.weight.square().sum()
            if "nan" in fault and step == 3 and rank == world - 1:
                loss = loss * torch.tensor(0.0).log()
            if "overflow" in features and step == 3:
                loss = loss * 1e38 * 1e38
            if "zero-loss" in fault:
                loss = loss * 0
            if "autograd-grad" in features:
                for parameter, gradient in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
                    parameter.grad = gradient.contiguous()
            else:
                scaler.scale(loss).backward()
        if not last:
            continue
        if "clip-first" in fault:
            nn.utils.clip_grad_norm_(parameters, 0.1)
        if "clip-first-by-hand" in fault:
            length = torch.stack([p.grad.norm() for p in parameters]).norm()
            torch._foreach_mul_([p.grad for p in parameters], min(1.0, 0.1 / float(length)))
        if "clip-by-shard" in fault:
            shards = [p.grad.to_local() for p in parameters]
            torch._foreach_mul_(shards, min(1.0, 0.1 / float(torch.stack([s.norm() for s in shards]).norm())))
        if "by-hand" in features:
            all_reduce_gradients()
        if "clipping" in features:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(parameters, 0.1)
        scaler.step(optimizer) if args.optimizer != "lbfgs" else optimizer.step(lambda: 0.0)
        scaler.update()
        optimizer.zero_grad()
        for _ in range(world if "scheduler-per-rank" in fault else 1):
            if rank == 0 or "scheduler-on-rank-0" not in fault:
                schedule.step()
        if "clamp" in features or ("clamp-on-rank-0" in fault and rank == 0):
            net.head.weight.data.clamp_(-0.1, 0.1)
        step += 1
    if "eval-mode-on-rank-0" in fault and rank == 0:
        model.eval()
    if "stop-on-rank-0" in fault and rank == 0 and world > 1:
        break
    if "barrier-on-rank-1" in fault and rank == 1:
        dist.barrier()
dist.destroy_process_group()
