"""Records each tensor's gradient as this rank computed it in the step's backward passes, before any reduction."""

from __future__ import annotations

from instep.probe.session import Session
from instep.probe.torch.adapter.weights import Weights
from instep.probe.torch.events import Collective, Gradient, HalfReduction, Updated, UpdateSkipped
from instep.probe.torch.sketches import HALF, Sketcher


class OwnGradientObserver:
    def __init__(self, session: Session, weights: Weights) -> None:
        self._recorder, self._facts = session.recorder, session.facts
        self._sums = Sketcher()
        weights.follow()
        on = session.events.on
        on(Gradient, lambda event: self._sums.add(event.name, event.values))
        on(Collective, self._collective)
        on(HalfReduction, lambda _: setattr(self._facts, "half_reduction", True))
        on(UpdateSkipped, lambda _: setattr(self, "_sums", Sketcher()))
        on(Updated, self._updated)

    def _collective(self, event: Collective) -> None:
        if getattr(event.first_argument, "dtype", None) in HALF and event.first_argument.numel() > 1:
            self._facts.half_reduction = True

    def _updated(self, _: Updated) -> None:
        self._recorder.step.own, self._sums = self._sums.packed(), Sketcher()
