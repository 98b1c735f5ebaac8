"""What the scripts of this folder share: their options, their data, and a block that knows nothing of ranks."""

import argparse
import importlib

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

WORDS, WIDTH, LENGTH, PADDING = 48, 32, 12, -100


def fully_shard(*args, **kwargs):
    home = "fsdp" if torch.__version__ >= "2.6" else "_composable.fsdp"
    return importlib.import_module(f"torch.distributed.{home}").fully_shard(*args, **kwargs)


def options(features, faults):
    parser = argparse.ArgumentParser()
    parser.add_argument("--batch-size", type=int, default=8, help="of one replica")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    # With choices, a misspelt case fails, and can't pass as the plain script.
    parser.add_argument("--with", dest="features", nargs="*", default=[], choices=features.split())
    parser.add_argument("--fault", nargs="*", default=[], choices=faults.split())
    return parser


def sentences(seed, padded=False, count=512):
    """Pairs of tokens and the tokens that follow them. Each sentence counts upwards unevenly, which can be learnt."""
    generator = torch.Generator().manual_seed(seed)
    first = torch.randint(WORDS, (count, 1), generator=generator)
    tokens = (first + torch.randint(1, 4, (count, LENGTH + 1), generator=generator).cumsum(1)) % WORDS
    inputs, targets = tokens[:, :-1].clone(), tokens[:, 1:].clone()
    if padded:
        beyond = torch.arange(LENGTH) >= torch.randint(4, LENGTH + 1, (count, 1), generator=generator)
        inputs[beyond], targets[beyond] = 0, PADDING
    return TensorDataset(inputs, targets)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

    def forward(self, x):
        # The number of heads is left open, since a rank may hold only some.
        q, k, v = (layer(x).unflatten(-1, (-1, 8)).transpose(1, 2) for layer in (self.query, self.key, self.value))
        return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return self.down(F.gelu(self.up(x)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm, self.attention = nn.LayerNorm(WIDTH), Attention()
        self.mlp_norm, self.mlp = nn.LayerNorm(WIDTH), FeedForward()

    def forward(self, x):
        x = x + self.attention(self.attention_norm(x))
        return x + self.mlp(self.mlp_norm(x))
