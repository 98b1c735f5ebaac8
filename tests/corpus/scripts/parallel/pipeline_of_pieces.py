"""Two stages on each rank, which are made as separate modules and have no names in a whole model."""

import torch
import torch.distributed as dist
from common import WIDTH, WORDS, options, sentences
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleLoopedBFS, ScheduleZBVZeroBubble
from torch.nn import functional as F
from torch.utils.data import DataLoader

args = options(features="v-shape in-a-list", faults="microbatches-summed").parse_args()
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()


def block():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())


def loss_of(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


torch.manual_seed(args.seed)
first = nn.Sequential(nn.Embedding(WORDS, WIDTH), block())
pieces = [first, block(), block(), nn.Sequential(block(), nn.Linear(WIDTH, WORDS))]
own = [rank, 3 - rank] if "v-shape" in args.features and world > 1 else range(rank, 4, world)
held = (nn.ModuleList if "in-a-list" in args.features else list)(pieces[index] for index in own)
optimizer = torch.optim.AdamW([weight for piece in held for weight in piece.parameters()], 1e-2)
if world > 1:
    stages = [PipelineStage(pieces[index], index, 4, torch.device("cpu")) for index in own]
    kind = ScheduleZBVZeroBubble if "v-shape" in args.features else ScheduleLoopedBFS
    schedule = kind(stages, 4, loss_fn=loss_of, scale_grads="microbatches-summed" not in args.fault)

for x, targets in DataLoader(sentences(args.seed), 8):
    if world > 1:
        schedule.step(*[x] * (0 in own), target=targets if 3 in own else None)
    else:
        for piece in held:
            x = piece(x)
        loss_of(x, targets).backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
