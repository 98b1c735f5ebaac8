"""Context parallelism: the ranks read the same samples, and each takes some positions. DDP averages over them all."""

import torch
import torch.distributed as dist
from common import LENGTH, PADDING, WIDTH, WORDS, FeedForward, options, sentences
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.nn import all_gather
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, default_collate

args = options(
    features="no-loader cut-in-collation zigzag flattened data",
    faults="positions-restart mean-per-rank count-not-scaled gather-outside-autograd sampler-by-rank",
).parse_args()
features, fault = args.features, args.fault

dist.init_process_group("gloo")
world = dist.get_world_size()
cp = min(2, world) if "data" in features else world
dp = world // cp
mesh = init_device_mesh("cpu", (dp, cp), mesh_dim_names=("dp", "cp"))
cp_group, (dp_rank, cp_rank) = mesh.get_group("cp"), mesh.get_coordinate()
shares = torch.arange(LENGTH).view(cp, -1)
if "zigzag" in features:
    # An early and a late piece for each rank, which evens out the work under a causal mask.
    pieces = torch.arange(LENGTH).view(2 * cp, -1)
    shares = torch.cat([pieces[:cp], pieces[cp:].flip(0)], 1)
own = shares[cp_rank]


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        parts = [torch.empty_like(x) for _ in range(cp)]
        dist.all_gather(parts, x, group=cp_group)
        return torch.cat(parts, 1)

    @staticmethod
    def backward(ctx, gradient):
        # The queries of every rank have used these keys and values.
        gradient = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(gradient, group=cp_group)
        return gradient.chunk(cp, 1)[cp_rank]


def gather(x):
    if "flattened" in features:
        return torch.cat([part.view_as(x) for part in all_gather(x.flatten(), cp_group)], 1)
    if "gather-outside-autograd" not in fault:
        return Gather.apply(x)
    parts = [torch.empty_like(x) for _ in range(cp)]
    dist.all_gather(parts, x.detach(), group=cp_group)
    parts[cp_rank] = x
    return torch.cat(parts, 1)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm = nn.LayerNorm(WIDTH)
        self.query, self.key_value = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 2 * WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp_norm, self.mlp = nn.LayerNorm(WIDTH), FeedForward()

    def forward(self, x, visible):
        normed = self.attention_norm(x)
        projected = self.query(normed), *gather(self.key_value(normed)).chunk(2, -1)
        q, k, v = (part.unflatten(-1, (4, -1)).transpose(1, 2) for part in projected)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, visible).transpose(1, 2).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.positions = nn.Embedding(WORDS, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(2))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WORDS)

    def forward(self, tokens):
        x = self.words(tokens) + self.positions(torch.arange(tokens.shape[1]) if "positions-restart" in fault else own)
        visible = own.unsqueeze(1) >= shares.flatten()
        for layer in self.layers:
            x = layer(x, visible)
        return self.head(self.norm(x))


def cut(batch):
    return [tensor[:, own] for tensor in batch]


def batches():
    dataset = sentences(args.seed, padded=True)
    if "no-loader" in features:
        for rows in torch.arange(len(dataset)).split(args.batch_size * dp):
            yield cut(dataset[rows.chunk(dp)[dp_rank]])
        return
    sampler = DistributedSampler(dataset) if "sampler-by-rank" in fault else DistributedSampler(dataset, dp, dp_rank)
    if "cut-in-collation" in features:
        yield from DataLoader(dataset, args.batch_size, sampler=sampler, collate_fn=lambda b: cut(default_collate(b)))
    else:
        yield from map(cut, DataLoader(dataset, args.batch_size, sampler=sampler))


torch.manual_seed(args.seed)
model = DistributedDataParallel(Model())
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)

for step, (inputs, targets) in zip(range(args.steps), batches(), strict=False):
    logits = model(inputs).flatten(0, 1)
    if "mean-per-rank" in fault:
        loss = F.cross_entropy(logits, targets.flatten())
    else:
        tokens = (targets != PADDING).sum()
        dist.all_reduce(tokens)
        sharing = dp if "count-not-scaled" in fault else world
        loss = F.cross_entropy(logits, targets.flatten(), reduction="sum") * sharing / tokens
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    dist.all_reduce(total := loss.detach().clone())
    if dist.get_rank() == 0:
        print(f"step {step}: loss {total.item() / world:.4f}")
dist.destroy_process_group()
