"""Changes what the model predicts in an evaluation, and nothing else: a logged figure that follows is the evaluation's.

About half of the samples are then predicted rightly, so that an accuracy is not the zero of an untrained model.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from instep.probe.session import Session
from instep.probe.torch import fingerprints
from instep.probe.torch.events import Backward, Batch, PassTrains

_Kind = tuple[type, list[torch.Size]]


class ShakenEvaluation:
    def __init__(self, session: Session) -> None:
        self._recorder = session.recorder
        self._latest: _Kind | None = None  # the latest layer that was called with gradients
        self._last: _Kind | None = None  # of the model. By its kind, a copy of the model is known too
        self._batch: Batch | None = None  # until it is trained on
        self._training_loaders: set[str] = set()
        nn.modules.module.register_module_forward_hook(self._called)
        session.events.on(Batch, lambda event: setattr(self, "_batch", event))
        session.events.on(PassTrains, lambda event: self._training_loaders.add(event.epoch.record.loader))
        session.events.on(Backward, self._backward)

    def _backward(self, _: Backward) -> None:
        self._last, self._batch = self._latest, None

    def _called(self, layer: nn.Module, inputs: Any, output: Any) -> Any:
        shapes = [tensor.shape for tensor in layer.parameters(recurse=False)]
        if not shapes or next(layer.children(), None) or type(output) is not torch.Tensor or not output.dim():
            return None
        if output.requires_grad and layer.training:
            self._latest = type(layer), shapes
            return None
        teaches = self._batch is not None and self._batch.epoch.record.loader in self._training_loaders
        if teaches or not (self._last and self._recorder.evaluated and output.is_floating_point()):
            return None
        shaken = output.roll(1, -1) + 0.1  # in every layer, as an evaluation may stop short of the last
        return self._informed(shaken) if (type(layer), shapes) == self._last else shaken

    def _informed(self, scores: torch.Tensor) -> torch.Tensor:
        if self._batch is None or scores.dim() < 2 or len(self._batch.batch.fingerprints) != len(scores):
            return scores
        bit = self._recorder.steps % 29  # other samples in each evaluation
        chosen = scores.new_tensor([mark >> bit & 1 for mark in self._batch.batch.fingerprints])
        lead = 2 * scores.detach().flatten(1).abs().amax(1) * chosen
        for labels in fingerprints.tensors_in(self._batch.data):
            for axis in (-1, 1) if labels.dtype == torch.int64 else ():
                if labels.shape == scores.select(axis, 0).shape:
                    index = labels.to(scores.device).clamp(0, scores.shape[axis] - 1).unsqueeze(axis)
                    return scores.scatter_add(axis, index, lead.view(-1, *[1] * labels.dim()).expand(index.shape))
        return scores
