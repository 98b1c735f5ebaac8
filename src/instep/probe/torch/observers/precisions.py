"""Records whether a full run computes in less than float32, which rounds too much for parity's usual limit."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import torch

from instep.probe.session import Session
from instep.probe.torch import tf32
from instep.probe.torch.events import Backward, Forward
from instep.probe.torch.fingerprints import tensors_in
from instep.records.facts import including

_NAMES = {torch.bfloat16: "bfloat16", torch.float16: "float16"}
_BY_CUDNN = re.compile(r"Convolution|CudnnRnn|CompiledFunction")  # compiled code may hold either
_AMPERE = (8, 0)


def install(session: Session) -> None:
    facts = session.facts

    def note(*precisions: str | None) -> None:
        facts.precisions = including(facts.precisions, *filter(None, precisions))

    def forward(event: Forward) -> None:
        """A compiled model hides its types, but not the autocast around it."""
        for device in ("cpu", "cuda") if event.with_gradients else ():
            if torch.is_autocast_enabled(device):
                note(_NAMES.get(torch.get_autocast_dtype(device)))

    def backward(event: Backward) -> None:
        if session.recorder.steps:
            return
        losses = list(tensors_in(event.loss))
        nodes = list(_graph(losses))
        note(*(_NAMES.get(given.dtype) for node in nodes for given in getattr(node, "_input_metadata", ())))
        has_tf32 = any(loss.is_cuda and torch.cuda.get_device_capability(loss.device) >= _AMPERE for loss in losses)
        if has_tf32 and tf32.is_on(convolutions=any(_BY_CUDNN.match(node.name()) for node in nodes)):
            note("TF32")

    session.events.on(Forward, forward)
    session.events.on(Backward, backward)


def _graph(losses: list[torch.Tensor]) -> Iterator[Any]:
    seen = {loss.grad_fn for loss in losses} - {None}
    waiting = list(seen)
    while waiting:
        yield (node := waiting.pop())
        earlier = {before for before, _ in node.next_functions if before is not None and before not in seen}
        seen |= earlier
        waiting += earlier
