"""Records the layers whose results depend on how the batch is split, and how the model is wrapped and called."""

from __future__ import annotations

from torch import nn

from instep.probe.session import Session
from instep.probe.torch.adapter.models import keeps_instance_statistics
from instep.probe.torch.adapter.weights import Weights
from instep.probe.torch.events import (
    BatchNormalised,
    Forward,
    Materialised,
    NestedBackward,
    TrainedForward,
    WrappedInDdp,
)
from instep.probe.torch.placements import is_sharded
from instep.records.facts import including

_DROPOUT = nn.modules.dropout._DropoutNd


def install(session: Session, weights: Weights) -> None:
    plan, facts, recorder, on = session.plan, session.facts, session.recorder, session.events.on
    dropouts: dict[int, list[nn.Module]] = {}  # by model

    def evaluates(event: Forward) -> None:
        if not event.with_gradients and not event.module.training:
            facts.evaluates = True

    def kinds_of_layer(event: Forward) -> None:
        for module in event.module.modules() if event.with_gradients else ():
            if not module.training:
                continue
            if isinstance(module, _DROPOUT) and module.p > 0:
                facts.dropout = True
            elif isinstance(module, nn.SyncBatchNorm):
                facts.synchronized_batchnorm = True
            elif isinstance(module, nn.modules.batchnorm._BatchNorm):
                facts.batchnorm = True
            elif keeps_instance_statistics(module):
                facts.instancenorm = True

    def trained_forward(event: TrainedForward) -> None:
        model = event.module
        if id(model) not in dropouts:
            dropouts[id(model)] = [inner for inner in model.modules() if isinstance(inner, _DROPOUT)]
        rates = {inner.p for inner in dropouts[id(model)] if inner.training and inner.p > 0}
        recorder.step.dropout = sorted({*recorder.step.dropout, *rates})
        if isinstance(model, nn.parallel.DistributedDataParallel):
            facts.ddp_called = True

    def wrapped(_: WrappedInDdp) -> None:
        facts.ddp = True

    def materialised(event: Materialised) -> None:
        if any(map(is_sharded, event.module.parameters())):
            facts.initialised_in_shards = True

    def normalised(event: BatchNormalised) -> None:
        facts.batchnorm = True
        if event.layer not in facts.batchnorm_layers:
            facts.batchnorm_layers += (event.layer,)
        if not recorder.steps:
            facts.batchnorm_sizes = including(facts.batchnorm_sizes, event.size)

    on(Forward, evaluates)
    if plan.observed.tensors:
        weights.follow()
        on(TrainedForward, trained_forward)
        on(WrappedInDdp, wrapped)
        on(Materialised, materialised)
        on(NestedBackward, lambda _: setattr(facts, "nested_backward", True))
    else:
        on(Forward, kinds_of_layer)
    if (plan.observed.tensors or plan.controls.batchnorm_by_rank) and not plan.is_reference:
        weights.follow()
        on(BatchNormalised, normalised)
