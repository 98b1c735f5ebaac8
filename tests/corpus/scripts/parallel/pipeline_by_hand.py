"""A pipeline written with send and recv. Each stage is a Sequential of its own, so all number their layers from 0."""

import torch
import torch.distributed as dist
from common import LENGTH, WIDTH, WORDS, options, sentences
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

args = options(
    features="stage-init tied clipping targets-sent one-at-a-time microbatches-by-stages tensor",
    faults="tied-not-reduced microbatches-summed clip-per-stage shuffled-by-rank",
).parse_args()
features, fault = args.features, args.fault
DEPTH = 4

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
tp = 2 if "tensor" in features and world >= 4 else 1
stages, (stage, tp_rank) = world // tp, divmod(rank, tp)
is_first, is_last = stage == 0, stage == stages - 1
before, after = rank - tp, rank + tp
tp_group = dist.new_subgroups(tp)[0] if tp > 1 else None
microbatches = 2 * stages if "microbatches-by-stages" in features else 4


def summed_over_shards(gradient):
    gradient = gradient.clone()
    dist.all_reduce(gradient, group=tp_group)
    return gradient


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH, bias=False), nn.Linear(2 * WIDTH, WIDTH, bias=False)
        if tp > 1:
            self.up.weight = nn.Parameter(self.up.weight.detach().chunk(tp, 0)[tp_rank].clone())
            self.down.weight = nn.Parameter(self.down.weight.detach().chunk(tp, 1)[tp_rank].clone())

    def forward(self, x):
        normed = self.norm(x)
        out = self.down(F.gelu(self.up(normed)))
        if tp > 1:
            normed.register_hook(summed_over_shards)
            # Autograd needn't see this sum: each term has the gradient of the whole.
            dist.all_reduce(out.detach(), group=tp_group)
        return x + out


def embedding():
    layer = nn.Embedding(WORDS, WIDTH)
    nn.init.normal_(layer.weight, std=0.2)
    return layer


makers = [embedding, *[Residual] * DEPTH, lambda: nn.Linear(WIDTH, WORDS)]
own = slice(0 if is_first else 1 + stage * DEPTH // stages, None if is_last else 1 + (stage + 1) * DEPTH // stages)
if "stage-init" in features:
    torch.manual_seed(args.seed + stage)
    model = nn.Sequential(*[make() for make in makers[own]])
else:
    torch.manual_seed(args.seed)
    model = nn.Sequential(*[make() for make in makers][own])

tied, other_end = None, (stages - 1 - stage) * tp + tp_rank
if "tied" in features:
    if stages == 1:
        model[-1].weight = model[0].weight
    elif is_first:
        tied = model[0].weight
        dist.send(tied.detach(), other_end)
    elif is_last:
        tied = model[-1].weight
        dist.recv(tied.detach(), other_end)
optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)


def received(source, *shape, dtype=torch.float32):
    dist.recv(tensor := torch.empty(shape, dtype=dtype), source)
    return tensor


def forward(inputs, targets):
    """The stage's input and its output, which on the last stage is the loss."""
    x = inputs if is_first else received(before, args.batch_size // microbatches, LENGTH, WIDTH).requires_grad_()
    y = model(x)
    if not is_last:
        dist.send(y.detach(), after)
        return x, y
    loss = F.cross_entropy(y.transpose(1, 2), targets)
    return x, loss if "microbatches-summed" in fault else loss / microbatches


def backward(x, y):
    y.backward(None if is_last else received(after, *y.shape))
    if not is_first:
        dist.send(x.grad, before)


def add_tied_gradients():
    sending = dist.isend(tied.grad, other_end)
    theirs = received(other_end, *tied.shape)
    sending.wait()
    tied.grad += theirs


def clip_gradients(limit):
    squares = torch.zeros(())
    for name, parameter in model.named_parameters():
        is_a_copy = (parameter is tied and is_last) or (tp_rank > 0 and not name.endswith(("up.weight", "down.weight")))
        if not is_a_copy:
            squares += parameter.grad.square().sum()
    if "clip-per-stage" not in fault:
        dist.all_reduce(squares)
    torch._foreach_mul_([p.grad for p in model.parameters()], min(1.0, limit / squares.sqrt().item()))


reads = is_first or (is_last and "targets-sent" not in features)
if reads:
    order = torch.Generator().manual_seed(args.seed + (rank if "shuffled-by-rank" in fault else 0))
    batches = iter(DataLoader(sentences(args.seed), args.batch_size, shuffle=True, generator=order))

for step in range(args.steps):
    inputs, targets = next(batches) if reads else (None, None)
    if "targets-sent" in features and stages > 1:
        if is_first:
            dist.send(targets, other_end)
        elif is_last:
            targets = received(other_end, args.batch_size, LENGTH, dtype=torch.long)
    passes = []
    for number in range(microbatches):
        passes.append(
            forward(
                inputs.chunk(microbatches)[number] if is_first else None,
                targets.chunk(microbatches)[number] if is_last else None,
            )
        )
        if "one-at-a-time" in features:
            backward(*passes[-1])
    if "one-at-a-time" not in features:
        for x, y in reversed(passes):
            backward(x, y)
    if tied is not None and "tied-not-reduced" not in fault:
        add_tied_gradients()
    if "clipping" in features:
        clip_gradients(0.25)
    optimizer.step()
    optimizer.zero_grad()
    if rank == world - 1:
        print(f"step {step}: loss {sum(loss.item() for _, loss in passes):.4f}")
dist.destroy_process_group()
