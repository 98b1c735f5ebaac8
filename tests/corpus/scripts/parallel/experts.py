"""A mixture of experts. Each rank reads its own samples and holds some experts, to which the tokens travel."""

import itertools

import torch
import torch.distributed as dist
from common import WIDTH, WORDS, Attention, FeedForward, options, sentences
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

parser = options(features="renumbered stacked rank-init data ddp", faults="experts-not-divided experts-averaged")
parser.add_argument("--top-k", type=int, default=2)
args = parser.parse_args()
features, fault = args.features, args.fault
EXPERTS = 4

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
ep = min(2, world) if "data" in features else world
ep_rank = rank % ep
grid = torch.arange(world).view(-1, ep)
ep_group, _ = dist.new_subgroups_by_enumeration(grid.tolist())
replica_group, _ = dist.new_subgroups_by_enumeration(grid.T.tolist())
held = range(ep_rank * EXPERTS // ep, (ep_rank + 1) * EXPERTS // ep)


class Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows, sent, received):
        ctx.counts = received, sent
        out = rows.new_empty(sum(received), WIDTH)
        dist.all_to_all_single(out, rows.contiguous(), received, sent, group=ep_group)
        return out

    @staticmethod
    def backward(ctx, gradient):
        return Exchange.apply(gradient, *ctx.counts), None, None


class StackedExperts(nn.Module):
    def __init__(self, count, kept):
        super().__init__()
        self.up = nn.Parameter(0.1 * torch.randn(count, WIDTH, 2 * WIDTH)[kept])
        self.down = nn.Parameter(0.1 * torch.randn(count, 2 * WIDTH, WIDTH)[kept])

    def forward(self, groups):
        return [F.gelu(rows @ up) @ down for rows, up, down in zip(groups, self.up, self.down, strict=True)]


def make_experts(count, kept):
    if "stacked" in features:
        return StackedExperts(count, kept)
    modules = [FeedForward() for _ in range(count)][kept]
    if "renumbered" in features:
        return nn.ModuleList(modules)
    return nn.ModuleDict(zip(map(str, held), modules, strict=True))


class Mixture(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False)
        if "rank-init" in features:
            # The layers after this one have replicas, and must go on drawing the same numbers on every rank.
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(args.seed + 100 * (depth + 1) + ep_rank)
                self.experts = make_experts(len(held), slice(None))
        else:
            self.experts = make_experts(EXPERTS, slice(held.start, held.stop))

    def forward(self, x):
        tokens = x.flatten(0, 1)
        weights, chosen = self.router(tokens).softmax(-1).topk(args.top_k)
        order = chosen.flatten().argsort(stable=True)
        leaving = chosen.flatten().bincount(minlength=EXPERTS)
        dist.all_to_all_single(arriving := torch.empty_like(leaving), leaving, group=ep_group)
        sent, received = (counts.view(ep, -1).sum(1).tolist() for counts in (leaving, arriving))
        rows = Exchange.apply(tokens[order // args.top_k], sent, received)

        # The rows arrive sorted by sender, and are wanted by expert.
        by_expert = torch.arange(len(held)).repeat(ep).repeat_interleave(arriving).argsort(stable=True)
        groups = rows[by_expert].split(arriving.view(ep, -1).sum(0).tolist())
        if "stacked" in features:
            results = self.experts(groups)
        else:
            results = [expert(group) for expert, group in zip(self.experts.children(), groups, strict=True)]

        back = Exchange.apply(torch.cat(results)[by_expert.argsort()], received, sent)[order.argsort()]
        return (back.view(-1, args.top_k, WIDTH) * weights.unsqueeze(-1)).sum(1).view_as(x)


class Layer(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.attention_norm, self.attention = nn.RMSNorm(WIDTH), Attention()
        self.mixture_norm, self.mixture = nn.RMSNorm(WIDTH), Mixture(depth)

    def forward(self, x):
        x = x + self.attention(self.attention_norm(x))
        return x + self.mixture(self.mixture_norm(x))


def reduce_gradients():
    for name, parameter in net.named_parameters():
        if name in expert_names and "experts-averaged" not in fault:
            # An expert's gradient is already a sum over the losses of the ranks that sent it tokens.
            dist.all_reduce(parameter.grad, group=replica_group)
            parameter.grad /= world // ep if "experts-not-divided" in fault else world
        elif name in expert_names or "ddp" not in features:
            dist.all_reduce(parameter.grad)
            parameter.grad /= world


torch.manual_seed(args.seed)
model = net = nn.Sequential(nn.Embedding(WORDS, WIDTH), Layer(0), Layer(1), nn.RMSNorm(WIDTH), nn.Linear(WIDTH, WORDS))
expert_names = [name for name, _ in net.named_parameters() if ".experts." in name]
if "ddp" in features:
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(net, expert_names)
    model = DistributedDataParallel(net)
optimizer = torch.optim.AdamW(net.parameters(), 1e-3)
dataset = sentences(args.seed)
loader = DataLoader(dataset, args.batch_size, sampler=DistributedSampler(dataset))

for step, (inputs, targets) in enumerate(itertools.islice(loader, args.steps)):
    loss = F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())
    loss.backward()
    reduce_gradients()
    optimizer.step()
    optimizer.zero_grad()
    if rank == 0:
        print(f"step {step}: loss {loss.item():.4f}")
dist.destroy_process_group()
