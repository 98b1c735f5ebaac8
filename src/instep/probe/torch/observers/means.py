"""Records the means that go into each loss: over how many items, and with what weight."""

from __future__ import annotations

import collections

import torch

from instep.probe.session import Session
from instep.probe.torch.events import Averaged, BackwardEnded


class MeanObserver:
    def __init__(self, session: Session) -> None:
        self._recorder = session.recorder
        self._calls: collections.Counter[str] = collections.Counter()
        self._weighed: dict[str, list[float]] = {}
        session.events.on(Averaged, self._averaged)
        session.events.on(BackwardEnded, self._ended)

    def _averaged(self, event: Averaged) -> None:
        def weigh(slope: torch.Tensor | None) -> None:
            if slope is not None:
                self._weighed[event.place] = [event.count, float(slope)]

        self._calls[event.place] += 1
        event.mean.register_hook(weigh)

    def _ended(self, _: BackwardEnded) -> None:
        # A call that is made several times may take each sample's own mean.
        once = {place: mean for place, mean in self._weighed.items() if self._calls[place] == 1}
        self._recorder.step.means = once | self._recorder.step.means
        self._calls.clear()
        self._weighed = {}
