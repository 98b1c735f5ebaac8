"""A language model that parallelize_module spreads over a mesh, alone or under FSDP2."""

import contextlib
import itertools
import os

import torch
import torch.distributed as dist
from common import WIDTH, WORDS, Block, fully_shard, options, sentences
from torch import nn
from torch.distributed._tensor import Replicate, Shard
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)
from torch.nn import functional as F
from torch.utils.data import DataLoader, DistributedSampler

args = options(
    features="sequence loss-parallel meta fsdp clipping plain-when-alone",
    faults="sampler-by-rank replicas-read-alike plain-norms",
).parse_args()
features, fault = args.features, args.fault


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.layers = nn.ModuleList(Block() for _ in range(2))
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, WORDS, bias=False)

    def forward(self, tokens):
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.head(self.norm(x))


def parallelize(model, mesh):
    between = Shard(1) if "sequence" in features else Replicate()
    inner = {name: ColwiseParallel() for name in ("attention.query", "attention.key", "attention.value", "mlp.up")}
    inner |= {name: RowwiseParallel(output_layouts=between) for name in ("attention.out", "mlp.down")}
    outer = {}
    if {"sequence", "loss-parallel", "meta"} & set(features):
        outer["embedding"] = RowwiseParallel(input_layouts=Replicate(), output_layouts=between)
        outer["head"] = ColwiseParallel(input_layouts=between, output_layouts=Replicate())
    if "loss-parallel" in features:
        outer["head"] = ColwiseParallel(input_layouts=between, use_local_output=False)
    if "sequence" in features:
        for name in ("attention", "mlp"):
            inner[name] = PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate())
        if "plain-norms" not in fault:
            inner |= {"attention_norm": SequenceParallel(), "mlp_norm": SequenceParallel()}
            outer["norm"] = SequenceParallel()
    for layer in model.layers:
        parallelize_module(layer, mesh, inner)
    parallelize_module(model, mesh, outer)


world = int(os.environ["WORLD_SIZE"])
tp = min(2, world) if "fsdp" in features else world
dp = world // tp
mesh = init_device_mesh("cpu", (dp, tp), mesh_dim_names=("dp", "tp"))
torch.manual_seed(args.seed)
with torch.device("meta" if "meta" in features else "cpu"):
    model = Model()
if tp > 1 or "plain-when-alone" not in features:
    parallelize(model, mesh["tp"])
if "fsdp" in features and (dp > 1 or "plain-when-alone" not in features):
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh["dp"])
if "meta" in features:
    model.to_empty(device="cpu")
    # No matrix has a replica here, and with one seed all of its shards would be alike.
    torch.manual_seed(args.seed + dist.get_rank())
    for name, parameter in model.named_parameters():
        if parameter.dim() == 2:
            nn.init.normal_(parameter, std=0.1)
        else:
            nn.init.constant_(parameter, 0.0 if name.endswith("bias") else 1.0)
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)

dataset = sentences(args.seed)
if "sampler-by-rank" in fault:
    sampler = DistributedSampler(dataset)
elif "replicas-read-alike" in fault:
    sampler = None
else:
    sampler = DistributedSampler(dataset, num_replicas=dp, rank=mesh.get_local_rank("dp"))
loader = DataLoader(dataset, args.batch_size, sampler=sampler)

for step, (inputs, targets) in enumerate(itertools.islice(loader, args.steps)):
    optimizer.zero_grad()
    logits = model(inputs)
    with loss_parallel() if "loss-parallel" in features else contextlib.nullcontext():
        loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten())
        loss.backward()
    if "clipping" in features:
        # Needs "sequence": it takes one norm over all gradients, so all must be on one mesh.
        nn.utils.clip_grad_norm_(model.parameters(), 0.25)
    optimizer.step()
    value = loss.item()
    if dist.get_rank() == 0:
        print(f"step {step}: loss {value:.4f}")
dist.destroy_process_group()
