"""Tensor parallelism by DTensors that belong to no module."""

import torch
import torch.distributed as dist
from common import options
from torch import nn
from torch.distributed._tensor import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

args = options(features="", faults="shuffled-by-rank").parse_args()
dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size(),))

torch.manual_seed(args.seed)
up = nn.Parameter(distribute_tensor(torch.randn(16, 30) / 4, mesh, [Shard(1)]))
down = nn.Parameter(distribute_tensor(torch.randn(30, 3) / 4, mesh, [Shard(0)]))
optimizer = torch.optim.Adam([up, down], 1e-2)

dataset = TensorDataset(torch.randn(80, 16), torch.randn(80, 3))
order = torch.Generator().manual_seed(dist.get_rank() * ("shuffled-by-rank" in args.fault))
for inputs, targets in DataLoader(dataset, args.batch_size, shuffle=True, generator=order):
    outputs = (DTensor.from_local(inputs, mesh, [Replicate()]) @ up).tanh() @ down
    F.mse_loss(outputs.full_tensor(), targets).backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
