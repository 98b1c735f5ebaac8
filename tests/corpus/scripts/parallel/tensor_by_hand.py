"""A language model with tensor parallelism written by hand. Activations are laid out as (position, sample, width)."""

import torch
import torch.distributed as dist
from common import LENGTH, PADDING, WIDTH, WORDS, options, sentences
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, DistributedSampler

parser = options(
    features="shard-init sequence vocab grouped data",
    faults="no-forward-reduction no-backward-reduction bias-on-every-rank norms-not-reduced replicas-counted-twice "
    "sampler-by-rank replicas-read-alike tokens-over-world tokens-over-model",
)
parser.add_argument("--max-norm", type=float, default=0.25, help="the default clips at every step, and 0 never")
args = parser.parse_args()
features, fault = args.features, args.fault
HEAD_SIZE = 4

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
tp = min(2, world) if "data" in features else world
dp, (dp_rank, tp_rank) = world // tp, divmod(rank, tp)
# Every rank has to take part in making every group.
tp_group = [dist.new_group(list(range(first, first + tp))) for first in range(0, world, tp)][dp_rank]
dp_group = [dist.new_group(list(range(first, world, tp))) for first in range(tp)][tp_rank]
torch.manual_seed(args.seed)
shard_generator = torch.Generator().manual_seed(args.seed + 1000 + tp_rank)


def summed(x):
    x = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(x, group=tp_group)
    return x


def gathered(x):
    pieces = [x.new_empty(x.shape) for _ in range(tp)]
    dist.all_gather(pieces, x.contiguous(), group=tp_group)
    return torch.cat(pieces)


def scattered(x):
    pieces = list(x.contiguous().chunk(tp))
    dist.reduce_scatter(own := torch.empty_like(pieces[0]), pieces, group=tp_group)
    return own


class Copy(torch.autograd.Function):
    """Leads into a sharded layer. Each rank finds only a part of the input's gradient."""

    @staticmethod
    def forward(ctx, x):
        return gathered(x) if "sequence" in features else x

    @staticmethod
    def backward(ctx, gradient):
        if "sequence" in features:
            return scattered(gradient)
        return gradient if "no-backward-reduction" in fault else summed(gradient)


class Reduce(torch.autograd.Function):
    """Leads out of a sharded layer. Each rank has only a part of the sum."""

    @staticmethod
    def forward(ctx, x, scatter):
        ctx.scatter = scatter
        return scattered(x) if scatter else summed(x)

    @staticmethod
    def backward(ctx, gradient):
        return gathered(gradient) if ctx.scatter else gradient, None


class SplitSequence(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.chunk(tp)[tp_rank].clone()

    @staticmethod
    def backward(ctx, gradient):
        return gathered(gradient)


class JoinSequence(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return gathered(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient.chunk(tp)[tp_rank]


def shard(shape, dim=0, strips=None):
    """This rank's part of a new weight. Of a fused weight, it holds a part of each strip."""
    if "shard-init" in features:
        own = [size // tp if axis == dim else size for axis, size in enumerate(shape)]
        values = torch.empty(own).normal_(std=0.1, generator=shard_generator)
    else:
        whole = torch.empty(shape).normal_(std=0.1)
        values = torch.cat([strip.chunk(tp, dim)[tp_rank] for strip in whole.split(strips or shape[dim], dim)], dim)
    parameter = nn.Parameter(values)
    parameter.sharded = True
    return parameter


class ColumnLinear(nn.Module):
    def __init__(self, inputs, *strips):
        super().__init__()
        self.widths = [strip // tp for strip in strips]
        self.weight = shard((sum(strips), inputs), strips=strips)
        self.bias = shard((sum(strips),), strips=strips)

    def forward(self, x):
        return F.linear(Copy.apply(x), self.weight, self.bias)


class RowLinear(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = shard((outputs, inputs), dim=1)
        self.bias = nn.Parameter(torch.empty(outputs).uniform_(-0.1, 0.1))

    def forward(self, x):
        if "no-forward-reduction" in fault:
            return F.linear(x, self.weight, self.bias)
        if "bias-on-every-rank" in fault:
            return Reduce.apply(F.linear(x, self.weight, self.bias), "sequence" in features)
        return Reduce.apply(F.linear(x, self.weight), "sequence" in features) + self.bias


def among_own_words(tokens):
    local = tokens - tp_rank * (WORDS // tp)
    is_own = (local >= 0) & (local < WORDS // tp)
    return local * is_own, is_own


class VocabularyEmbedding(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = shard((WORDS, WIDTH))

    def forward(self, tokens):
        local, is_own = among_own_words(tokens)
        return Reduce.apply(F.embedding(local, self.weight) * is_own.unsqueeze(-1), False)


def vocabulary_loss(logits, targets):
    """The summed cross-entropy, from logits of which no rank has more than its own words'."""
    largest = logits.detach().amax(-1, keepdim=True)
    dist.all_reduce(largest, dist.ReduceOp.MAX, group=tp_group)
    logits = logits - largest
    local, is_own = among_own_words(targets)
    right = Reduce.apply(logits.gather(-1, local.unsqueeze(-1)).squeeze(-1) * is_own, False)
    total = Reduce.apply(logits.exp().sum(-1), False)
    return ((total.log() - right) * (targets != PADDING)).sum()


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        key_width = WIDTH // 2 if "grouped" in features else WIDTH
        self.attention_norm = nn.LayerNorm(WIDTH)
        self.qkv = ColumnLinear(WIDTH, WIDTH, key_width, key_width)
        self.out = RowLinear(WIDTH, WIDTH)
        self.mlp_norm = nn.LayerNorm(WIDTH)
        self.gate_up = ColumnLinear(WIDTH, 2 * WIDTH, 2 * WIDTH)
        self.down = RowLinear(2 * WIDTH, WIDTH)

    def forward(self, x):
        strips = self.qkv(self.attention_norm(x)).split(self.qkv.widths, -1)
        q, k, v = (strip.unflatten(-1, (-1, HEAD_SIZE)).permute(1, 2, 0, 3) for strip in strips)
        grouping = {"enable_gqa": True} if "grouped" in features else {}  # torch 2.4 lacks it
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, **grouping)
        x = x + self.out(attended.permute(2, 0, 1, 3).flatten(2))
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = VocabularyEmbedding() if "vocab" in features else nn.Embedding(WORDS, WIDTH)
        self.positions = nn.Parameter(0.1 * torch.randn(LENGTH, 1, WIDTH))
        self.layers = nn.ModuleList(Layer() for _ in range(2))
        self.norm = nn.LayerNorm(WIDTH)
        self.head = ColumnLinear(WIDTH, WORDS) if "vocab" in features else nn.Linear(WIDTH, WORDS)

    def forward(self, tokens):
        x = self.embedding(tokens.T) + self.positions
        if "sequence" in features:
            x = SplitSequence.apply(x)
        for layer in self.layers:
            x = layer(x)
        x = self.norm(x)
        if "sequence" in features and "vocab" not in features:
            x = JoinSequence.apply(x)
        return self.head(x).transpose(0, 1)


def reduce_gradients():
    if "sequence" in features:
        # These replicas have each seen only their rank's positions.
        for module in model.modules():
            if isinstance(module, RowLinear):
                dist.all_reduce(module.bias.grad, group=tp_group)
            if isinstance(module, nn.LayerNorm) and "norms-not-reduced" not in fault:
                dist.all_reduce(module.weight.grad, group=tp_group)
                dist.all_reduce(module.bias.grad, group=tp_group)
    if dp > 1:
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad, group=dp_group)
            parameter.grad /= dp


def clip_gradients():
    squares = torch.zeros(())
    for parameter in model.parameters():
        if hasattr(parameter, "sharded") or tp_rank == 0 or "replicas-counted-twice" in fault:
            squares += parameter.grad.square().sum()
    dist.all_reduce(squares, group=tp_group)
    factor = (args.max_norm / (squares.sqrt() + 1e-6)).clamp(max=1)
    for parameter in model.parameters():
        parameter.grad.mul_(factor)


model = Model()
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
dataset = sentences(args.seed, padded=True)
sampler = DistributedSampler(dataset, num_replicas=dp, rank=dp_rank)
if "sampler-by-rank" in fault:
    sampler = DistributedSampler(dataset)
if "replicas-read-alike" in fault:
    sampler = DistributedSampler(dataset, num_replicas=1, rank=0)
loader = DataLoader(dataset, args.batch_size, sampler=sampler)
counting_group = None if "tokens-over-world" in fault else tp_group if "tokens-over-model" in fault else dp_group

for step, (inputs, targets) in enumerate(loader, 1):
    logits = model(inputs)
    if "vocab" in features:
        loss = vocabulary_loss(logits, targets)
    else:
        loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
    tokens = (targets != PADDING).sum()
    dist.all_reduce(tokens, group=counting_group)
    loss = loss * dp / tokens
    loss.backward()
    reduce_gradients()
    if args.max_norm:
        clip_gradients()
    optimizer.step()
    optimizer.zero_grad()
    if rank == 0:
        print(f"step {step}: loss {loss.item():.4f}")
    if step == args.steps:
        break
dist.destroy_process_group()
