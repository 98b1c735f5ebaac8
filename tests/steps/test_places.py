"""The module and the line of a fault, through the real command."""

import json
from pathlib import Path

import pytest
from corpus.planted import FAULTS, MODELS, planted

from instep import cli

SCRIPT = """
import os, sys
import torch, torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler

dist.init_process_group("gloo")
world = dist.get_world_size()
torch.manual_seed(0)


class Block(nn.Module):
    def __init__(self, is_last):
        super().__init__()
        self.is_last, self.up, self.down, self.squash = is_last, nn.Linear(4, 6), nn.Linear(6, 4), nn.Softmax(dim=1)

    def forward(self, x):
        h = self.up(x)
        h = F.gelu(h)
        h = self.squash(h)
        return x + self.down(h)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(False), Block(True)])

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


model = nn.parallel.DistributedDataParallel(Net())
optimizer = torch.optim.SGD(model.parameters(), 0.1)
data, passes = torch.randn(64, 4), 1
for number, x in enumerate(DataLoader(data, 8, sampler=DistributedSampler(data, shuffle=False)), 1):
    out = model(x)
    loss = out.square().mean()
    (loss / passes).backward()
    if number % passes == 0:
        optimizer.step()
        optimizer.zero_grad()
"""
GELU, LOSS = "h = F.gelu(h)", "loss = out.square().mean()"
CENTRED = {GELU: f"{GELU}\n        h = h - h.mean(0) if self.is_last else h"}
SILU = {GELU: "h = F.silu(h) if self.is_last else F.gelu(h)"}
RENAMED = {"self.blocks": "self.layers", "h = self.up(x)": "h = F.linear(x, self.up.weight, self.up.bias)"}
HEALTHY_STATISTIC = """h = self.up(x)
        top = h.detach().abs().max()
        dist.all_reduce(top, dist.ReduceOp.MAX)
        h = h / top"""


def write(name, changes):
    source = SCRIPT
    for old, new in changes.items():
        assert old in source
        source = source.replace(old, new)
    Path(name).write_text(source)


@pytest.fixture
def first_finding(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def check(changes, reference=None, *options):
        write("train.py", changes)
        if reference is not None:
            write("other.py", reference)
            options = ["--reference-script=other.py", *options]
        assert cli.main(["check", "--cpu", "--steps=2", "--json=result.json", *options, "train.py"]) == 1
        return json.loads(Path("result.json").read_text())["findings"][0]

    return check


def case(name, changes, module, line, reference=None, *, in_ci=False):
    marks = pytest.mark.slow if in_ci else pytest.mark.exhaustive
    return pytest.param(changes, reference, module, line, id=name, marks=marks)


@pytest.mark.parametrize(
    ("changes", "reference", "module", "line"),
    [
        case("another script", SILU, "blocks.1", "F.silu", RENAMED, in_ci=True),
        case("a call left out", {GELU: "h = h if self.is_last else F.gelu(h)"}, "blocks.1", "self.squash(h)", {}),
        case(
            "compiled",
            CENTRED | {"optimizer = ": "model = torch.compile(model, backend='eager')\noptimizer = "},
            "blocks.1",
            "h.mean(0)",
        ),
        case(
            "beside a healthy statistic",
            CENTRED | {"h = self.up(x)": HEALTHY_STATISTIC},
            "blocks.1",
            "h.mean(0)",
        ),
        case(
            "a term of the loss",
            {LOSS: f"{LOSS}\n    centre = out.mean(0)\n    loss = loss + centre.square().sum()"},
            None,
            "centre = out.mean(0)",
        ),
        case("divided by the ranks", {LOSS: f"{LOSS}\n    loss = loss / world"}, None, "loss / world"),
        case(
            "a reference that accumulates",
            CENTRED | {"4), 1": "4), 2 // world", "h.mean(0)": "h * world / 4"},
            "blocks.1",
            "world / 4",
        ),
        case(
            "checkpointed",
            CENTRED | {"block(x)": "checkpoint(block, x, use_reentrant=False)"},
            "blocks.1",
            "h.mean(0)",
        ),
        case(
            "cut off",
            {GELU: f"{GELU}\n        if world > 1 and self.is_last:\n            h = h.detach() + 0 * h"},
            "blocks.1",
            "h.detach()",
        ),
        case(
            "through a view",
            {GELU: f"{GELU}.clone()\n        h[:, 0].mul_(world if self.is_last else 1)"},
            "blocks.1",
            "mul_",
        ),
        case(
            "sharded",
            CENTRED
            | {
                "nn.parallel.DistributedDataParallel(": "fully_shard(",
                "import os": "from torch.distributed.fsdp import fully_shard\nimport os",
            },
            "blocks.1",
            "h.mean(0)",
        ),
    ],
)
def test_the_place_is_named(first_finding, changes, reference, module, line):
    finding = first_finding(changes, reference)
    assert (finding["module"], line in finding["lines"][0]["text"]) == (module, True), finding
    number = int(finding["source"].removeprefix("train.py:"))
    assert line in Path("train.py").read_text().splitlines()[number - 1]


@pytest.mark.slow
def test_a_librarys_layer_comes_with_the_users_line(first_finding):
    finding = first_finding({"Softmax(dim=1)": "Softmax(dim=int(not is_last))"})
    own, librarys = finding["lines"]
    assert (finding["module"], own["text"]) == ("blocks.1.squash", "h = self.squash(h)")
    assert librarys["shown_as"].startswith("torch/nn/modules/activation.py:")


@pytest.mark.slow
def test_a_fault_outside_the_passes_gets_no_place(first_finding):
    step = "        optimizer.step()"
    finding = first_finding({step: f"        model.module.blocks[0].up.weight.grad[0] *= world\n{step}"})
    assert (finding["cause"], finding["module"], finding["source"]) == ("gradient-differs", None, None)


def test_the_seeds_plant_each_fault_in_each_model():
    cases = [planted(seed) for seed in range(len(FAULTS) * len(MODELS))]
    assert len({tuple(one.command.split()[1:3]) for one in cases}) == len(cases)
    assert all(compile(one.source, one.command, "exec") and one.source.count(one.line) == 1 for one in cases)


@pytest.mark.slow
@pytest.mark.parametrize("case", [planted(3), planted(12), planted(28)], ids=lambda case: case.command)
def test_a_planted_fault_is_located(case, tmp_path):
    result = case.run(tmp_path)
    assert case.mistakes(result) == [], result["printed"]
