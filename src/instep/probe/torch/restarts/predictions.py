"""A model's output for a batch of its training, in evaluation mode."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from instep.library import models as modes
from instep.probe.checkpoints import Prediction
from instep.probe.torch import fingerprints
from instep.probe.torch.placements import Shard
from instep.probe.torch.restarts import calls
from instep.probe.torch.sketches import Sketcher


def predict(number: int, model: nn.Module, batch: Any, step: int = 0) -> Prediction:
    """For a model that this rank holds whole."""
    outputs, error = outputs_of(model, batch)
    prediction = Prediction(number, type(model).__name__, step, outputs=outputs, error=error)
    if error:
        return prediction
    sketcher = Sketcher()
    with torch.no_grad(), torch.autocast(batch[1][0], enabled=False):
        for place, tensor in enumerate(model.parameters()):
            sketcher.add(str(place), tensor, into="weights")
        return replace(prediction, weights=sketcher.values()["weights"])


def outputs_of(model: nn.Module, batch: Any) -> tuple[list[float], str]:
    """One sketch of them all, or else the error."""
    (args, kwargs), autocast = tree_map_only(torch.Tensor, torch.clone, batch[0]), batch[1]
    sketcher = Sketcher()
    try:
        with (
            calls.seeded(0),
            _same_kernels(),
            modes.evaluating([model]),
            torch.autocast(*autocast, cache_enabled=False),
        ):
            output = calls.run(model, args, kwargs)
    except Exception as error:
        return [], f"{type(error).__name__}: {error}"
    with torch.no_grad(), torch.autocast(autocast[0], enabled=False):
        for place, tensor in enumerate(fingerprints.tensors_in(output)):
            # Masked logits are infinite, or nearly so, and would drown the rest.
            local = Shard.of(tensor).local
            sketcher.add(str(place), local.masked_fill(local.float().abs() > 1e30, 0), into="outputs")
        return sketcher.values().get("outputs", []), ""


@contextlib.contextmanager
def _same_kernels() -> Iterator[None]:
    """If cuDNN chose by timing them, another process might get others, and in TF32 round otherwise by 1e-3."""
    cudnn = torch.backends.cudnn
    before, (cudnn.benchmark, cudnn.deterministic) = (cudnn.benchmark, cudnn.deterministic), (False, True)
    try:
        yield
    finally:
        cudnn.benchmark, cudnn.deterministic = before


def built_alike(one: nn.Module, other: nn.Module) -> bool:
    if type(one) is not type(other):
        return False
    return [tensor.shape for tensor in one.parameters()] == [tensor.shape for tensor in other.parameters()]
