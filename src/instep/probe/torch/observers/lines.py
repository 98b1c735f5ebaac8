"""Records the script's lines that call the model, read batches, clip and update."""

from __future__ import annotations

from instep.probe.session import Session
from instep.probe.torch.events import Batch, Clipping, EngineBackward, TrainedForward, Update


def install(session: Session) -> None:
    on, called = session.events.on, session.recorder.called
    on(TrainedForward, lambda _: called("calls-the-model"))
    on(Batch, lambda event: called("reads-a-batch", event.epoch.record.loader))
    on(EngineBackward, lambda _: called("starts-the-backward-pass"))
    on(Clipping, lambda _: called("clips"))
    on(Update, lambda _: called("updates"))
