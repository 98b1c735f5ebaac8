"""Records which ranges of a weight's rows the script takes apart again, as it does a fused projection's."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.overrides import TorchFunctionMode

from instep.probe.session import Session
from instep.probe.torch import fingerprints
from instep.probe.torch.adapter.models import Models
from instep.probe.torch.events import Backward
from instep.probe.torch.sketches import random_integers

_TAKE_APART = ("Split", "UnsafeSplit", "Unbind", "Select", "Slice")  # how the names of their nodes begin
_MOST_HOPS, _MOST_PARTS = 12, 24

_Part = tuple[Any, Any]  # what to differentiate, and what has its shape and type


class _KeptParts(TorchFunctionMode):  # type: ignore[misc]
    """For torch 2.4, which differentiates tensors alone, and no edge of a graph."""

    def __init__(self) -> None:
        super().__init__()
        self.by_node: dict[Any, list[torch.Tensor]] = collections.defaultdict(list)
        self.__enter__()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        for part in fingerprints.tensors_in(result):
            is_new = not any(part is given for given in args)
            if is_new and part.grad_fn is not None and part.grad_fn.name().startswith(_TAKE_APART):
                self.by_node[part.grad_fn].append(part)
        return result


def install(session: Session, models: Models) -> None:
    wanted = dict(session.plan.observed.strips)
    kept = _KeptParts() if torch.__version__.startswith("2.4.") else None

    def parts_of(node: Any) -> list[_Part]:
        if kept:
            return [(part, part) for part in kept.by_node[node]]
        return [(GradientEdge(node, number), about) for number, about in enumerate(node._input_metadata)]

    def look(event: Backward) -> None:
        users, weights = _users(event.loss), models.parameters()
        for name in [name for name in wanted if name in weights and weights[name].requires_grad]:
            if (node := get_gradient_edge(weights[name]).node) in users:
                parts = itertools.islice(itertools.chain(*map(parts_of, _cuts_after(node, users))), _MOST_PARTS)
                session.recorder.step.strips[name] = _strips(weights[name], wanted.pop(name), list(parts))
        if kept:
            kept.by_node.clear()

    session.events.on(Backward, look)


def _users(loss: Any) -> dict[Any, list[Any]]:
    """For each node of autograd's graph, those that take its results."""
    users: dict[Any, list[Any]] = collections.defaultdict(list)
    nodes = [tensor.grad_fn for tensor in fingerprints.tensors_in(loss) if tensor.grad_fn]
    for node in nodes:
        for inner in (inner for inner, _ in node.next_functions if inner):
            nodes += [inner] * (inner not in users)
            users[inner].append(node)
    return dict(users)


def _cuts_after(first: Any, users: dict[Any, list[Any]]) -> Iterator[Any]:
    """The nodes that take apart what this one leads to, the nearest first."""
    nodes, seen = [first], {first}
    for _ in range(_MOST_HOPS):
        nodes = list(dict.fromkeys(user for node in nodes for user in users.get(node, ()) if user not in seen))
        seen.update(nodes)
        yield from (node for node in nodes if node.name().startswith(_TAKE_APART))


def _strips(weight: torch.Tensor, axis: int, parts: list[_Part]) -> list[int]:
    """Their lengths. A part depends on just those rows that get a gradient from it."""
    length, ranges = weight.shape[axis], set()
    for edge, about in parts:
        slope = random_integers(torch.Size(about.shape).numel(), 2**16, seed=4).view(about.shape) + 1.0
        (gradient,) = torch.autograd.grad(edge, weight, slope.to(weight.device, about.dtype), retain_graph=True)
        rows = gradient.to_dense().movedim(axis, 0).reshape(length, -1).any(1).nonzero().flatten().tolist()
        if 0 < len(rows) < length and len(rows) == rows[-1] - rows[0] + 1:
            ranges.add((rows[0], rows[-1] + 1))
    ends = [0]
    while further := [end for start, end in ranges if start == ends[-1]]:
        ends.append(max(further))
    return [end - start for start, end in itertools.pairwise(ends)] if ends[-1] == length else [length]
