"""Faults that a seed plants at one line of a model, with the module and the line that must be named.

`python tests/corpus/score.py --planted 0 36` checks those seeds.
"""

import random
import textwrap

from corpus.cases import Written

# Each works on `h`, whose first axis counts the samples.
FAULTS = {
    "centred": "h = h - {small} * h.mean(0, keepdim=True)",
    "batch-rms": "h = (h / h.square().mean().sqrt()).tanh()",
    "batch-max": "h = h / h.detach().abs().max()",
    "neighbour": "h = h + {small} * h.roll(1, 0)",
    "wrong-reshape": "h = h.transpose(0, 1).reshape(h.shape)",
    "by-world": "h = h + {small} * dist.get_world_size() * h.tanh()",
    "by-rank": "h = h + {small} * h.sin() * dist.get_rank()",
    "only-distributed": "h = h.tanh() if dist.get_world_size() > 1 else h",
    "backward-by-world": "h = ScaledBackward.apply(h, {small})",
    "backward-unreduced": "h = SharedScale.apply(h)",
    "backward-centred": "h = CentredBackward.apply(h)",
    "hook": "h.register_hook(lambda g: g * (1 + {small} * dist.get_world_size()))",
}
_START = """\
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


class ScaledBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, share):
        ctx.share = share
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        return g * (1 + ctx.share * dist.get_world_size()), None


class CentredBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        return g - g.mean(0, keepdim=True)


class SharedScale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        scale = x.abs().mean()
        dist.all_reduce(scale)
        ctx.save_for_backward(x, scale / dist.get_world_size())
        return x / (scale / dist.get_world_size())

    @staticmethod
    def backward(ctx, g):
        x, scale = ctx.saved_tensors
        return g / scale - (g * x).sum() / scale**2 * x.sign() / x.numel()
"""
_TRAINING = """

dist.init_process_group("gloo")
torch.manual_seed(0)
net, data = build()
model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
for x, y in DataLoader(data, 8, sampler=DistributedSampler(data)):
    loss = loss_of(model, x, y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
dist.destroy_process_group()
"""
# A line "# SLOT module" is where a fault may go, and `{}` in the module stands for the block.
_OWN_TRANSFORMER = """

class Norm(nn.Module):
    def __init__(self, number):
        super().__init__()
        self.number, self.gain = number, nn.Parameter(torch.ones(32))

    def forward(self, h):
        h = h * torch.rsqrt(h.square().mean(-1, keepdim=True) + 1e-6)
        # SLOT blocks.{}.norm
        return h * self.gain


class Attention(nn.Module):
    def __init__(self, number):
        super().__init__()
        self.number, self.qkv, self.out = number, nn.Linear(32, 96), nn.Linear(32, 32)

    def forward(self, x):
        batch, length, _ = x.shape
        h = self.qkv(x)
        # SLOT blocks.{}.attention
        q, k, v = h.view(batch, length, 3, 4, 8).permute(2, 0, 3, 1, 4)
        future = torch.ones(length, length).triu(1).bool()
        h = (q @ k.transpose(-1, -2) / 8**0.5).masked_fill(future, float("-inf")).softmax(-1) @ v
        # SLOT blocks.{}.attention
        return self.out(h.transpose(1, 2).reshape(batch, length, 32))


class Block(nn.Module):
    def __init__(self, number):
        super().__init__()
        self.number, self.norm, self.attention = number, Norm(number), Attention(number)
        self.norm2, self.up, self.down = nn.LayerNorm(32), nn.Linear(32, 64), nn.Linear(64, 32)
        self.drop = nn.Dropout(0.1)

    def forward(self, x):
        x = x + self.drop(self.attention(self.norm(x)))
        h = F.gelu(self.up(self.norm2(x)))
        # SLOT blocks.{}
        return x + self.down(h)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.places = nn.Embedding(50, 32), nn.Embedding(12, 32)
        self.blocks, self.head = nn.Sequential(*map(Block, range(12))), nn.Linear(32, 50)

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens) + self.places(torch.arange(12))))


def build():
    tokens = torch.randint(50, (64, 13))
    return Net(), TensorDataset(tokens[:, :-1], tokens[:, 1:])


def loss_of(model, x, y):
    return F.cross_entropy(model(x).flatten(0, 1), y.flatten())
"""
# None lies before a BatchNorm of the same branch, which would undo a factor, and leave no fault.
_RESNET = """

class Block(nn.Module):
    def __init__(self, number):
        super().__init__()
        self.number, width, stride = number, 8 << number // 2, 2 if number in (2, 4, 6) else 1
        self.conv1, self.bn1 = nn.Conv2d(width // stride, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width)
        self.relu, self.shortcut = nn.ReLU(inplace=True), nn.Identity()
        if stride == 2:
            self.shortcut = nn.Sequential(nn.Conv2d(width // 2, width, 1, 2, bias=False), nn.BatchNorm2d(width))

    def forward(self, x):
        h = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        # SLOT blocks.{}
        h = h + self.shortcut(x)
        h = self.relu(h)
        # SLOT blocks.{}
        return h


class ResNet18(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 7, 1, 3), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(3, 2, 1))
        self.blocks, self.head = nn.Sequential(*map(Block, range(8))), nn.Linear(64, 10)

    def forward(self, x):
        return self.head(self.blocks(self.stem(x)).mean((2, 3)))


def build():
    return ResNet18(), TensorDataset(torch.randn(64, 3, 32, 32), torch.randint(10, (64,)))


def loss_of(model, x, y):
    return F.cross_entropy(model(x), y)
"""
_LLAMA = """
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama import modeling_llama


class Mlp(modeling_llama.LlamaMLP):
    def forward(self, x):
        h = self.act_fn(self.gate_proj(x))
        # SLOT model.layers.{}.mlp
        h = self.down_proj(h * self.up_proj(x))
        # SLOT model.layers.{}.mlp
        return h


class Norm(modeling_llama.LlamaRMSNorm):
    def forward(self, x):
        h = super().forward(x)
        # SLOT model.layers.{}.input_layernorm
        return h


def build():
    sizes = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=6, num_attention_heads=4)
    config = LlamaConfig(vocab_size=50, initializer_range=0.1, **sizes)
    net = LlamaForCausalLM(config)
    for number, layer in enumerate(net.model.layers):
        layer.mlp, layer.input_layernorm = Mlp(config), Norm(32)
        layer.mlp.number = layer.input_layernorm.number = number
    tokens = torch.randint(50, (64, 12))
    return net, TensorDataset(tokens, tokens)


def loss_of(model, x, y):
    return model(input_ids=x, labels=y).loss
"""
MODELS = {"transformer": (_OWN_TRANSFORMER, 12), "resnet": (_RESNET, 8), "llama": (_LLAMA, 6)}


class Planted(Written):
    def mistakes(self, result):
        return self.misplaced(result) if result["verdict"] == "fail" else [f"verdict {result['verdict']}"]


def planted(seed):
    """Seeds go through the models and the faults in turn, and draw the place and the fault's size."""
    chance = random.Random(seed)
    model, fault = list(MODELS)[seed % len(MODELS)], list(FAULTS)[seed // len(MODELS) % len(FAULTS)]
    code, blocks = MODELS[model]
    lines, block = (_START + code + _TRAINING).splitlines(), chance.randrange(blocks)
    slot = chance.choice([number for number, line in enumerate(lines) if "# SLOT" in line])
    module, line = lines[slot].split()[-1].format(block), FAULTS[fault].format(small=chance.choice([0.5, 0.05, 0.01]))
    lines[slot] = textwrap.indent(f"if self.number == {block}:\n    {line}", " " * 8)
    source = "\n".join(one for one in lines if "# SLOT" not in one) + "\n"
    return Planted(f"{seed} {model} {fault} {module}", "fail", steps=2, module=module, line=line, source=source)
