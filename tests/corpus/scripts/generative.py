"""Steps that draw noise or compare samples with each other: a VAE, a GAN and a contrastive loss."""

import sys

import torch
import torch.distributed as dist
import torch.distributed.nn
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

kind = sys.argv[1]
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
data = torch.randn(192, 12)
loader = DataLoader(data, batch_size=8, sampler=DistributedSampler(data, shuffle=False))
activation = nn.RReLU() if kind == "random-slopes" else nn.LeakyReLU()
encoder = DistributedDataParallel(nn.Sequential(nn.Linear(12, 16), activation, nn.Linear(16, 8)))
decoder = DistributedDataParallel(nn.Sequential(nn.Linear(4, 16), nn.ELU(), nn.Linear(16, 12)))
optimizers = [torch.optim.Adam(model.parameters(), 1e-3) for model in (encoder, decoder)]
if "same-seed" not in sys.argv:
    torch.manual_seed(1 + rank)


def step(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def gathered(keys):
    if kind == "local-negatives":
        return keys, 0
    if kind == "gather-outside-autograd":
        parts = [torch.empty_like(keys) for _ in range(world)]
        dist.all_gather(parts, keys.detach())
        parts[rank] = keys
        return torch.cat(parts), rank * len(keys)
    return torch.cat(torch.distributed.nn.all_gather(keys)), rank * len(keys)


both = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()]) if kind == "vae" else None
for _ in range(20):
    for x in loader:
        if "shuffled" in sys.argv:
            x = x[torch.randperm(len(x))]
        if kind == "vae":
            mean, log_variance = encoder(x).chunk(2, dim=1)
            latent = mean + torch.randn_like(mean) * (log_variance / 2).exp()
            step(both, F.mse_loss(decoder(latent), x) + (mean.square() + log_variance.exp() - log_variance).mean())
        elif kind == "gan":
            fake = decoder(torch.randn(len(x), 4))
            step(optimizers[0], F.softplus(-encoder(x)).mean() + F.softplus(encoder(fake.detach())).mean())
            step(optimizers[1], F.softplus(-encoder(fake)).mean())
        elif kind == "crops":
            features = encoder(x).repeat(2, 1)
            step(optimizers[0], (features * torch.rand(len(features), 1)).square().mean())
        elif kind == "random-partners":
            features = encoder(x)
            step(optimizers[0], (features * features[torch.randperm(len(x))]).mean())
        elif kind == "random-slopes":
            step(optimizers[0], encoder(x).square().mean())
        else:
            queries, keys = encoder(x).chunk(2, dim=1)
            keys, offset = gathered(keys.contiguous())
            if kind == "gather-outside-autograd":
                queries, offset = gathered(queries.contiguous())[0], 0
            step(optimizers[0], F.cross_entropy(queries @ keys.T, torch.arange(len(queries)) + offset))
