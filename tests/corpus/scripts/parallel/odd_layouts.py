"""Small split models without a DataLoader, some in layouts that can't be set against one process."""

import torch
import torch.distributed as dist
from common import options
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

args = options(
    features="by-head hidden-order padded grows sliced-late needs-two compiled loader own-seeds traced",
    faults="no-reduction other-inputs",
).parse_args()
features, fault = args.features, args.fault
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
assert world > 1 or "needs-two" not in features, "this model needs two ranks"
WIDTH = 16


class Enter(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        dist.all_reduce(gradient := gradient.clone())
        return gradient


class Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        dist.all_reduce(x := x.clone())
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.own = 32 if {"grows", "sliced-late"} & set(features) else 32 // world
        self.own += 4 * ("padded" in features and world > 1)
        self.first, self.last = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 3)
        if "own-seeds" in features:
            torch.manual_seed(1 + rank)
        self.fused, self.down = nn.Linear(WIDTH, 2 * self.own), nn.Linear(self.own, WIDTH, bias=False)

    def forward(self, x):
        fused = self.fused(Enter.apply(self.first(x)))
        if "by-head" in features:
            gate, up = (part.flatten(1) for part in fused.view(len(x), -1, 2, 4).unbind(2))
        elif "hidden-order" in features:
            gate, up = fused[:, torch.arange(self.own)], fused[:, torch.arange(self.own, 2 * self.own)]
        else:
            gate, up = fused[:, : self.own], fused[:, self.own :]
        hidden = F.silu(gate) * up
        if "sliced-late" in features:
            hidden = hidden * (torch.arange(self.own) % world == rank)
        part = self.down(hidden)
        return self.last(part if "no-reduction" in fault else Leave.apply(part))


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.last = nn.Linear(WIDTH, 3)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh()
        return self.last(x)


def batches():
    if "loader" in features:
        yield from DataLoader(TensorDataset(torch.randn(64, WIDTH), torch.randint(3, (64,))), 8)
    else:
        for step in range(args.steps):
            torch.manual_seed(step + 100 * rank * ("other-inputs" in fault))
            yield torch.randn(8, WIDTH), torch.randint(3, (8,))


torch.manual_seed(0)
if "traced" in features:
    from torch.distributed.pipelining import ScheduleGPipe, SplitPoint, pipeline

    cuts = {f"layers.{4 // world * stage}": SplitPoint.BEGINNING for stage in range(1, world)}
    stage = pipeline(Plain(), (torch.zeros(4, WIDTH),), split_spec=cuts).build_stage(rank, torch.device("cpu"))
    model, schedule = stage.submod, ScheduleGPipe(stage, 2, loss_fn=F.cross_entropy)
else:
    model = torch.compile(Gated(), backend="eager") if "compiled" in features else Gated()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for inputs, targets in batches():
    if "traced" in features:
        schedule.step(*[inputs] * (rank == 0), target=targets if rank == world - 1 else None)
    else:
        F.cross_entropy(model(inputs), targets).backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
