"""Training scripts that a seed puts together from common idioms, healthy or with one planted fault.

`python tests/corpus/score.py --generated 0 300` checks the healthy ones of those seeds, and `--faulty` the others.
"""

import random
import textwrap

from corpus.cases import Written

IDIOMS = {
    "batch": ["constant", "class", "option", "dict", "global"],
    "loss": ["mean", "sum-by-length", "sum-by-constant", "global-count", "penalty", "sum-and-penalty"],
    "precision": ["float32", "float32", "autocast", "bfloat16", "half-only-kernel", "scaler"],
    "randomness": ["none", "none", "dropout", "mixup", "noise", "own-generator", "drop-path"],
    "data": ["sampler", "long-epochs", "subset", "stream", "whole-batches", "slices", "random-rows"],
    "accumulation": ["none", "none", "no-sync", "by-ranks"],
    "schedule": ["none", "by-loader", "by-samples", "one-cycle"],
    "evaluation": ["none", "reduced", "rank-0"],
    "reduction": ["ddp", "ddp", "by-hand"],
    "normalisation": ["none", "none", "layer", "batch"],
    "launcher": [*["torchrun"] * 17, "spawn", "fork", "fork"],
    "logger": ["wandb", *["report"] * 4],
}
# Each fault, with the idioms in which it can be planted.
FAULTS = {
    "times-world": {},
    "over-world": {},
    "not-synced": {},
    "stepped-per-rank": {"schedule": ["by-loader", "by-samples"]},
    "stops-early": {},
    "not-sharded": {"data": ["sampler", "long-epochs", "subset", "stream", "whole-batches", "slices"]},
    "no-set-epoch": {"data": ["sampler", "long-epochs"]},
    "not-reduced": {"evaluation": ["reduced"]},
    "penalty-per-rank": {"loss": ["penalty"]},
    "local-count": {"loss": ["global-count"]},
    "underflow": {"precision": ["autocast"]},
}

_SIZES = {
    "constant": ("BATCH = 8", "BATCH"),
    "class": ("class CFG:\n    bs = 8", "CFG.bs"),
    "option": (
        "parser = argparse.ArgumentParser()\nparser.add_argument('--width', type=int, default=8)\n"
        "parser.add_argument('--per-device', type=int, default=8)\nargs = parser.parse_args()",
        "args.per_device",
    ),
    "dict": ("config = {'train': {'size': 8}}", "config['train']['size']"),
    "global": ("GLOBAL = 16", "(GLOBAL // world)"),
}
_LOSSES = {
    "mean": "each.mean()",
    "sum-by-length": "each.sum() / len(x)",
    "sum-by-constant": "each.sum() / {size}",
    "global-count": "(each * (y > 0)).sum() * {share} / counted",
    "penalty": "each.mean() + 0.05 * {penalties} * net.head.weight.float().square().sum()",
    "sum-and-penalty": "each.sum() / {size} + 0.05 * net.head.weight.float().square().sum()",
}
_NOISE = {
    "mixup": "x = x.lerp(x[torch.randperm(len(x))], float(np.random.beta(2, 8)))",
    "noise": "x = x + 0.1 * torch.randn_like(x)",
    "own-generator": "x = x + torch.tensor([[own.gauss(0, 0.1)] for _ in x], dtype=x.dtype)",
}
_DATA = {
    "sampler": (
        "sampler = DistributedSampler(data, {shards}, {shard})\nloader = DataLoader(data, {size}, sampler=sampler)"
    ),
    "subset": "loader = DataLoader(Subset(data, range({shard}, len(data), {shards})), {size})",
    "stream": "loader = DataLoader(Stream([data[i] for i in range({shard}, len(data), {shards})]), {size})",
    "whole-batches": (
        "rows = torch.arange({shard}, len(data), {shards}).split({size})\n"
        "loader = DataLoader(Stream([data[i] for i in rows]), batch_size=None)"
    ),
    "slices": "loader = [data[rows] for rows in torch.arange({shard}, len(data), {shards}).split({size})]",
    "random-rows": "loader = RandomRows(data, {size}, len(data) // ({size} * world))",
}
_DATA["long-epochs"] = _DATA["sampler"]
_SCHEDULES = {
    "none": "None",
    "by-loader": "LambdaLR(optimizer, lambda step: 1 - step / (EPOCHS * {length} // accumulate + 1))",
    "by-samples": "LambdaLR(optimizer, lambda step: min(1, (step + 1) * {size} * world * accumulate / 2000))",
    "one-cycle": "OneCycleLR(optimizer, 0.01, total_steps=EPOCHS * {length} // accumulate)",
}
_LOGGERS = {
    "wandb": "import wandb\nwandb.init(mode='disabled')\nlog = wandb.log",
    "report": "from instep import report as log",
}
_SCRIPT = """\
import argparse
import contextlib
import os
import random

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.optim.lr_scheduler import LambdaLR, OneCycleLR
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset, TensorDataset

EPOCHS = 2
{settings}


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


class RandomRows:
    def __init__(self, data, size, length):
        self.data, self.size, self.length = data, size, length

    def __iter__(self):
        return (self.data[torch.randint(len(self.data), (self.size,))] for _ in range(self.length))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(10, 16), {normalisation}, nn.GELU(), nn.Dropout({dropout}))
        self.branch, self.head = nn.Linear(16, 16), nn.Linear(16, 3)

    def forward(self, x):
        hidden = self.body(x)
        branch = self.branch(hidden)
        {in_forward}
        return self.head(hidden + branch.tanh()).float()


def train(rank, world):
    {join}
    torch.manual_seed(0)
    inputs = torch.randn({samples} + 48, 10)
    labels, inputs = inputs[:, :3].argmax(1), inputs.to({dtype})
    data, held_out = TensorDataset(inputs[48:], labels[48:]), TensorDataset(inputs[:48], labels[:48])
    net = Net().to({dtype})
    model = {wrapped}
    torch.manual_seed(1 + rank)
    np.random.seed(1 + rank)
    own = random.Random(rank)
    {data}
    accumulate = {accumulate}
    optimizer = torch.optim.AdamW(net.parameters(), 1e-3)
    schedule = {schedule}
    scaler = torch.amp.GradScaler("cpu", init_scale=256, enabled={scaler})
    {logger}
    for epoch in range(EPOCHS):
        {set_epoch}
        for number, (x, y) in enumerate(loader, 1):
            {noise}
            {count}
            with {quiet}:
                with {autocast}:
                    each = F.cross_entropy({called}(x), y, reduction="none")
                loss = {loss}
                scaler.scale(loss{factor} / accumulate).backward()
            if number % accumulate:
                continue
            {reduce}
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            for _ in range({advances}):
                schedule.step()
            {stop}
        {evaluate}
    dist.destroy_process_group()


if __name__ == "__main__":
    {launch}
"""
_EVALUATION = """\
net.eval()
totals = torch.zeros(3)
with torch.no_grad(), {autocast}:
    for x, y in DataLoader({part}, 6):
        scores = net(x)
        totals += torch.tensor([F.cross_entropy(scores, y) * len(y), (scores.argmax(1) == y).sum(), len(y)])
net.train()
{pool}
if rank == 0:
    log({{"score/a": float(totals[0] / totals[2]), "score/b": float(totals[1] / totals[2]), "epoch": epoch}})"""


class Generated(Written):
    def mistakes(self, result):
        return [f"verdict {result['verdict']}"] * (result["verdict"] != self.verdict)


def generated(seed, *, faulty=False):
    chance = random.Random(seed)
    fault = chance.choice(sorted(FAULTS)) if faulty else None
    choice = {name: chance.choice(FAULTS.get(fault, {}).get(name, idioms)) for name, idioms in IDIOMS.items()}
    if choice["batch"] == "global" and choice["accumulation"] == "by-ranks":  # it would take twice the batch alone
        choice["accumulation"] = "none"
    if choice["loss"] == "global-count" and choice["accumulation"] == "by-ranks":  # its count would be one pass's
        choice["accumulation"] = "no-sync"
    name = " ".join([str(seed), *filter(None, [fault]), *(idiom for idiom in choice.values() if idiom != "none")])
    return Generated(name, "fail" if faulty else "pass", source=_write(fault, **choice))


def _write(
    fault,
    batch,
    loss,
    precision,
    randomness,
    data,
    accumulation,
    schedule,
    evaluation,
    reduction,
    normalisation,
    launcher,
    logger,
):
    settings, size = _SIZES[batch]
    shard = {"shard": "0", "shards": "1"} if fault == "not-sharded" else {"shard": "rank", "shards": "world"}
    has_length = data in ("sampler", "long-epochs", "subset", "slices")
    length = "len(loader)" if has_length else f"(len(data) // ({size} * {shard['shards']}))"
    dtype = {"autocast": "bfloat16", "half-only-kernel": "bfloat16", "scaler": "float16"}.get(precision)
    autocast = f"torch.autocast('cpu', torch.{dtype})" if dtype else "contextlib.nullcontext()"
    in_ddp = reduction == "ddp"
    reduce = ["for weight in net.parameters():", "    dist.all_reduce(weight.grad)", "    weight.grad /= world"]
    reduce = [] if in_ddp or fault == "not-synced" else reduce
    if fault == "underflow":
        reduce += ["for weight in net.parameters() if world > 1 and each.dtype != branch_dtype[0] else ():"]
        reduce += ["    weight.grad.copy_((weight.grad * 1e-5).half().float() * 1e5)"]
    in_forward = ["branch_dtype[:] = [branch.dtype]"] * (fault == "underflow")
    in_forward += ["assert branch.dtype == torch.bfloat16, 'this kernel needs half precision'"] * (
        precision == "half-only-kernel"
    )
    if randomness == "drop-path":
        in_forward += ["branch = branch * branch.new_empty(len(x), 1).bernoulli_(0.8) if self.training else branch"]
    count = ["counted = (y > 0).sum().clamp(min=1)" if fault == "local-count" else "counted = (y > 0).sum()"]
    count += ["dist.all_reduce(counted)"] * (fault != "local-count")
    lines = {
        "settings": [settings, *["branch_dtype = [None]"] * (fault == "underflow")],
        "in_forward": in_forward,
        "join": ["dist.init_process_group('gloo', rank=rank, world_size=world)"],
        "data": [_DATA[data].format(size=size, **shard)],
        "logger": [_LOGGERS[logger]] * (evaluation != "none"),
        "set_epoch": ["sampler.set_epoch(epoch)"] * (data in ("sampler", "long-epochs") and fault != "no-set-epoch"),
        "noise": [_NOISE.get(randomness, "")],
        "count": count * (loss == "global-count"),
        "reduce": reduce,
        "stop": ["if world > 1 and number >= 2 * accumulate:", "    return dist.destroy_process_group()"]
        * (fault == "stops-early"),
        "evaluate": [
            _EVALUATION.format(
                autocast=autocast,
                part="held_out" if evaluation == "rank-0" else "Subset(held_out, range(rank, 48, world))",
                pool="dist.all_reduce(totals)" * (evaluation == "reduced" and fault != "not-reduced"),
            )
        ]
        * (evaluation != "none"),
        "launch": [
            "train(int(os.environ['RANK']), int(os.environ['WORLD_SIZE']))"
            if launcher == "torchrun"
            else "os.environ.update(MASTER_ADDR='localhost', MASTER_PORT='29500')\nworld = torch.cuda.device_count()\n"
            f"torch.multiprocessing.start_processes(train, (world,), world, start_method={launcher!r})"
        ],
    }
    terms = {"size": size, "share": "1" if fault == "local-count" else "world"}
    return _SCRIPT.format(
        **{name: _indented(name, "\n".join(text)) for name, text in lines.items()},
        normalisation={"none": "nn.Identity()", "layer": "nn.LayerNorm(16)", "batch": "nn.BatchNorm1d(16)"}[
            normalisation
        ],
        dropout=0.2 * (randomness == "dropout"),
        samples=3200 if data == "long-epochs" else 192,
        dtype="torch.bfloat16" if precision == "bfloat16" else "torch.float32",
        wrapped="nn.parallel.DistributedDataParallel(net)" if in_ddp else "net",
        accumulate={"none": "1", "no-sync": "2", "by-ranks": "4 // world"}[accumulation],
        schedule=_SCHEDULES[schedule].format(size=size, length=length),
        scaler=precision == "scaler",
        quiet="model.no_sync() if number % accumulate else contextlib.nullcontext()"
        if in_ddp
        else "contextlib.nullcontext()",
        autocast=autocast,
        called="net" if fault == "not-synced" else "model",
        loss=_LOSSES[loss].format(**terms, penalties="world" if fault == "penalty-per-rank" else "1"),
        factor={"times-world": " * world", "over-world": " / world"}.get(fault, ""),
        advances="world" if fault == "stepped-per-rank" else int(schedule != "none"),
    )


def _indented(name, text):
    """As deep as the script's placeholder of that name."""
    line = next(line for line in _SCRIPT.splitlines() if line.strip() == f"{{{name}}}")
    return textwrap.indent(text or "pass", line[: line.index("{")]).lstrip()
