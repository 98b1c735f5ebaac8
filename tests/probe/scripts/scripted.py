"""TorchScript compiles the functions that the probe has patched, however the script reaches them."""

import torch
from torch import nn, randn
from torch.nn.functional import dropout, max_pool2d


def doubled(x: torch.Tensor):
    return 2 * x


@torch.jit.script
class Counter:  # a class's names are looked up in the frame that defines it
    def __init__(self):
        self.total = doubled(torch.ones(1))


@torch.jit.script
def imported_by_name(x: torch.Tensor):
    return max_pool2d(dropout(x + 0 * randn(4), 0.5, False), 2) + Counter().total


@torch.jit.script
def through_the_module(x: torch.Tensor):
    torch.manual_seed(0)
    with torch.autocast("cpu", enabled=False):
        loss = torch.relu(x + torch.zeros(1, device=torch.device("cpu"))).sum()
    torch.autograd.backward([loss])
    return loss


class Subclass(torch.jit.ScriptModule):
    @torch.jit.script_method
    def forward(self, x):
        return nn.functional.leaky_relu(x + torch.ones(1))


class Holder(nn.Module):
    def __init__(self):
        super().__init__()
        self.activation = nn.functional.hardtanh
        self.layers = nn.Sequential(nn.BatchNorm2d(1), nn.ReLU(), nn.Dropout(), nn.MaxPool2d(2))

    def forward(self, x):
        return self.activation(self.layers(x))


ones = torch.ones(1, 1, 4, 4, requires_grad=True)
assert imported_by_name(ones).flatten().tolist() == [3] * 4
assert through_the_module(ones).item() == ones.grad.sum().item() == 16
assert Subclass()(ones).sum().item() == 32
holder = Holder().eval()
assert torch.allclose(torch.jit.script(holder)(ones), holder(ones))
assert torch.allclose(torch.jit.trace(holder, ones.detach())(ones), holder(ones))
