"""Records the collectives behind a loss, an update or an evaluation's figures, and what schedulers decide on."""

from __future__ import annotations

import torch

from instep.probe.session import Session
from instep.probe.torch.adapter.weights import Weights
from instep.probe.torch.events import (
    Backward,
    BackwardEnded,
    Batch,
    Collective,
    EvaluationBegins,
    PlateauDecision,
    Update,
    Updated,
)
from instep.records.trace import PLATEAU


class ReductionObserver:
    def __init__(self, session: Session, weights: Weights) -> None:
        self._session, self._recorder, self._weights = session, session.recorder, weights.follow()
        self._since_batch = 0
        self._updating = False
        on = session.events.on
        on(EvaluationBegins, lambda _: setattr(self._recorder, "collectives", 0))
        on(Collective, self._collective)
        on(Batch, self._begin_loss)
        on(Backward, self._end_loss)
        on(BackwardEnded, self._begin_loss)
        on(Update, lambda _: setattr(self, "_updating", True))
        on(Updated, self._updated)
        on(PlateauDecision, lambda event: self._recorder.log("ReduceLROnPlateau", float(event.figure), PLATEAU))

    def _begin_loss(self, _: object) -> None:
        self._since_batch = 0

    def _end_loss(self, _: Backward) -> None:
        self._recorder.step.collectives += self._since_batch

    def _updated(self, _: Updated) -> None:
        self._updating, self._since_batch = False, 0

    def _collective(self, event: Collective) -> None:
        facts, weights, tensor = self._session.facts, self._weights, event.first_argument
        self._recorder.collectives += 1
        self._since_batch += 1
        if self._updating and not facts.ddp and not any(one.weight.placement for one in weights.stepping):
            facts.reduces_in_step = True
        is_plain = isinstance(tensor, torch.Tensor) and type(tensor.data) is torch.Tensor
        if event.name == "all_reduce" and is_plain and tensor.layout == torch.strided:  # noqa: SIM102
            if tensor.data_ptr() in weights.addresses:
                self._session.unsupported("weight averaging")
