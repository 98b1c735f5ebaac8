"""A small transformer with tied weights on sentences of unequal length, which are padded batch by batch."""

import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, DistributedSampler

parser = argparse.ArgumentParser()
parser.add_argument("--mean-per-rank", action="store_true", help="the fault: a mean over each rank's own tokens")
parser.add_argument("--sparse", action="store_true")
parser.add_argument("--masked", action="store_true", help="the collation hides tokens at random")
parser.add_argument("--equal-lengths", action="store_true")
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()
WORDS, WIDTH, PADDING = 50, 32, -100


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, WIDTH, sparse=args.sparse)
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(WIDTH, 2, 64, 0.1, batch_first=True) for _ in range(2))
        self.head = nn.Linear(WIDTH, WORDS)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(16))
        if not args.sparse:
            self.head.weight = self.embedding.weight

    def forward(self, tokens):
        hidden, mask = self.embedding(tokens), self.mask[: tokens.shape[1], : tokens.shape[1]]
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return self.head(hidden)


def collate(sentences):
    padded = nn.utils.rnn.pad_sequence(sentences, batch_first=True, padding_value=PADDING)
    inputs = padded[:, :-1].clamp(min=0)
    return inputs.masked_fill(torch.rand(inputs.shape) < 0.2, 0) if args.masked else inputs, padded[:, 1:]


dist.init_process_group("gloo")
torch.manual_seed(args.seed)
sentences = [
    torch.randint(WORDS, (12 if args.equal_lengths else int(length),)) for length in torch.randint(3, 16, (192,))
]
sampler = DistributedSampler(sentences)
loader = DataLoader(sentences, batch_size=8, sampler=sampler, collate_fn=collate)
model = nn.parallel.DistributedDataParallel(Model())
optimizer = torch.optim.SGD(model.parameters(), 0.01) if args.sparse else torch.optim.Adam(model.parameters(), 1e-3)
for epoch in range(100):
    sampler.set_epoch(epoch)
    for inputs, targets in loader:
        summed = F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten(), reduction="sum")
        tokens = (targets != PADDING).sum()
        if not args.mean_per_rank:
            dist.all_reduce(tokens)
            summed = summed * dist.get_world_size()
        optimizer.zero_grad()
        (summed / tokens).backward()
        optimizer.step()
