"""Records how many collectives went into an evaluation's figures, and the figures that schedulers decide on."""

from __future__ import annotations

import torch

from instep.probe.session import Session
from instep.probe.torch.adapter.weights import Weights
from instep.probe.torch.events import Collective, EvaluationBegins, PlateauDecision
from instep.records.trace import PLATEAU


def install(session: Session, weights: Weights) -> None:
    recorder = session.recorder

    def evaluation_begins(_: EvaluationBegins) -> None:
        recorder.collectives = 0

    def collective(event: Collective) -> None:
        recorder.collectives += 1
        tensor = event.first_argument
        is_plain = isinstance(tensor, torch.Tensor) and type(tensor.data) is torch.Tensor
        if event.name == "all_reduce" and is_plain and tensor.layout == torch.strided:  # noqa: SIM102
            if tensor.data_ptr() in weights.addresses:
                session.unsupported("weight averaging")

    weights.follow()
    session.events.on(EvaluationBegins, evaluation_begins)
    session.events.on(Collective, collective)
    session.events.on(PlateauDecision, lambda event: recorder.log("ReduceLROnPlateau", float(event.figure), PLATEAU))
