"""A language model cut into stages for torch.distributed.pipelining, with or without replicas of the pipeline."""

import torch
import torch.distributed as dist
from common import WIDTH, WORDS, Block, fully_shard, options, sentences
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe, ScheduleInterleaved1F1B
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

SCHEDULES = {"gpipe": ScheduleGPipe, "1f1b": Schedule1F1B, "interleaved": ScheduleInterleaved1F1B}
DEPTH = 4

parser = options(
    features="renumbered stage-init tied clipping ddp fsdp microbatches-by-stages plain-when-alone",
    faults="tied-not-reduced microbatches-summed clip-per-stage sampler-by-rank shuffled-by-rank",
)
parser.add_argument("--schedule", choices=SCHEDULES, default="gpipe")
args = parser.parse_args()
features, fault = args.features, args.fault
if "tied" in features and args.schedule == "interleaved":
    parser.error("on one rank, both stages would scale the gradient of the tied weight")


class Transformer(nn.Module):
    """The whole model, or a stage of it."""

    def __init__(self, depths, first=True, last=True):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, WIDTH) if first else None
        self.layers = nn.ModuleDict({str(depth): Block() for depth in depths})
        self.norm = nn.LayerNorm(WIDTH) if last else None
        self.head = nn.Linear(WIDTH, WORDS, bias=False) if last else None
        if first:
            nn.init.normal_(self.embedding.weight, std=0.1)
        if first and last and "tied" in features:
            self.head.weight = self.embedding.weight

    def forward(self, x):
        if self.embedding is not None:
            x = self.embedding(x)
        for layer in self.layers.children():
            x = layer(x)
        return x if self.head is None else self.head(self.norm(x))


def build(index):
    depths = range(index * DEPTH // n_stages, (index + 1) * DEPTH // n_stages)
    first, last = index == 0, index == n_stages - 1
    if "stage-init" in features:
        torch.manual_seed(args.seed + index)
        part = Transformer(depths, first, last)
    else:
        torch.manual_seed(args.seed)
        part = Transformer(range(DEPTH))
        for depth in set(range(DEPTH)) - set(depths):
            del part.layers[str(depth)]
        if not first:
            part.embedding = None
        if not last:
            part.norm = part.head = None
    if "renumbered" in features:
        part.layers = nn.ModuleList(part.layers.values())
    return part


def replicate(part):
    if "ddp" in features:
        return DistributedDataParallel(part, process_group=mesh.get_group("dp"))
    if "fsdp" in features:
        for module in (*part.layers.children(), part):
            fully_shard(module, mesh=mesh["dp"])
    return part


def loss_of(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def clip_gradients(limit):
    if "clip-per-stage" in fault:
        nn.utils.clip_grad_norm_(parameters, limit)
        return
    # The last stage's copy of a tied weight is counted on the first.
    norm = nn.utils.get_total_norm([p.grad for p in parameters if is_first or p is not tied])
    squared = (norm.full_tensor() if "fsdp" in features else norm).square()
    dist.all_reduce(squared, group=pp_group)
    nn.utils.clip_grads_with_norm_(parameters, limit, squared.sqrt())


dist.init_process_group("gloo")
world = dist.get_world_size()
pp = min(2, world) if "ddp" in features or "fsdp" in features else world
dp = world // pp
mesh = init_device_mesh("cpu", (pp, dp), mesh_dim_names=("pp", "dp"))
pp_group, pp_rank = mesh.get_group("pp"), mesh.get_local_rank("pp")
is_first, is_last = pp_rank == 0, pp_rank == pp - 1
pipelined = pp > 1 or "plain-when-alone" not in features
n_stages = 2 * pp if args.schedule == "interleaved" and pipelined else pp
own_stages = range(pp_rank, n_stages, pp)
parts = [build(index) for index in own_stages]

tied = None
if "tied" in features and pp > 1:
    ends, _ = dist.new_subgroups_by_enumeration(mesh.mesh[[0, -1]].T.tolist())
    if is_first or is_last:
        tied = parts[0].embedding.weight if is_first else parts[0].head.weight
        dist.broadcast(tied.detach(), group=ends, group_src=0)
parts = [replicate(part) for part in parts]
parameters = [parameter for part in parts for parameter in part.parameters()]
optimizer = torch.optim.AdamW(parameters, 1e-3)

if pipelined:
    stages = [
        PipelineStage(part, index, n_stages, torch.device("cpu"), group=pp_group)
        for index, part in zip(own_stages, parts, strict=True)
    ]
    schedule = SCHEDULES[args.schedule](
        stages if args.schedule == "interleaved" else stages[0],
        n_microbatches=2 * pp if "microbatches-by-stages" in features else 4,
        loss_fn=loss_of,
        scale_grads="microbatches-summed" not in fault,
    )

dataset = sentences(args.seed)
if "sampler-by-rank" in fault:
    sampler = DistributedSampler(dataset)
else:
    shuffling = dist.get_rank() if "shuffled-by-rank" in fault else 0
    sampler = DistributedSampler(dataset, dp, mesh.get_local_rank("dp"), seed=shuffling)
loader = DataLoader(dataset, args.batch_size, sampler=sampler, drop_last=True)

for step, (inputs, targets) in zip(range(args.steps), loader, strict=False):
    optimizer.zero_grad()
    losses = []
    if not pipelined:
        losses.append(loss_of(parts[0](inputs), targets))
        losses[0].backward()
    elif is_first and is_last:
        schedule.step(inputs, target=targets, losses=losses)
    elif is_first:
        schedule.step(inputs)
    elif is_last:
        schedule.step(target=targets, losses=losses)
    else:
        schedule.step()
    if tied is not None and "tied-not-reduced" not in fault:
        dist.all_reduce(tied.grad, group=ends)
    if "clipping" in features:
        clip_gradients(0.25)
    optimizer.step()
    if dist.get_rank() == world - 1:
        print(f"step {step}: loss {torch.stack(losses).mean().item():.4f}")
dist.destroy_process_group()
