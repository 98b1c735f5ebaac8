"""A language model under FSDP1, written for CUDA."""

import functools
import os

import torch
import torch.distributed as dist
from common import WIDTH, WORDS, Block, options, sentences
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, ShardingStrategy
from torch.distributed.fsdp.wrap import transformer_auto_wrap_policy
from torch.nn import functional as F
from torch.utils.data import DataLoader, DistributedSampler

args = options(
    features="original gradients-only hybrid bfloat16 tied ignored accumulation evaluation",
    faults="clip-by-shard ignored-not-reduced times-world",
).parse_args()
features, fault = args.features, args.fault
dist.init_process_group("nccl")
world, device = dist.get_world_size(), int(os.environ["LOCAL_RANK"])
torch.manual_seed(args.seed)

net = nn.Sequential(nn.Embedding(WORDS, WIDTH), Block(), Block(), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WORDS))
if "tied" in features:
    net[-1].weight = net[0].weight
ignored = [net[3]] if "ignored" in features else []
strategy, mesh = ShardingStrategy.SHARD_GRAD_OP if "gradients-only" in features else ShardingStrategy.FULL_SHARD, None
if "hybrid" in features and world == 4:
    strategy, mesh = ShardingStrategy.HYBRID_SHARD, dist.init_device_mesh("cuda", (2, 2))
model = FullyShardedDataParallel(
    net,
    sharding_strategy=strategy,
    auto_wrap_policy=functools.partial(transformer_auto_wrap_policy, transformer_layer_cls={Block}),
    mixed_precision=MixedPrecision(torch.bfloat16, torch.bfloat16) if "bfloat16" in features else None,
    ignored_modules=ignored,
    device_id=device,
    use_orig_params="original" in features,
    device_mesh=mesh,
)
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
dataset = sentences(args.seed)
loader = DataLoader(dataset, args.batch_size, sampler=DistributedSampler(dataset))
accumulation = 2 if "accumulation" in features else 1

for number, (inputs, targets) in enumerate(loader, 1):
    loss = F.cross_entropy(model(inputs.to(device)).flatten(0, 1).float(), targets.to(device).flatten())
    (loss * (world if "times-world" in fault else 1) / accumulation).backward()
    if number % accumulation:
        continue
    for parameter in (parameter for module in ignored for parameter in module.parameters()):
        if "ignored-not-reduced" not in fault:
            dist.all_reduce(parameter.grad)
            parameter.grad /= world
    if "clip-by-shard" in fault:
        nn.utils.clip_grad_norm_(model.parameters(), 0.25)
    else:
        model.clip_grad_norm_(0.25)
    optimizer.step()
    optimizer.zero_grad()
    if "evaluation" in features:
        with torch.no_grad():
            model.eval()(inputs.to(device))
        model.train()
    if number == args.steps * accumulation:
        break
dist.destroy_process_group()
