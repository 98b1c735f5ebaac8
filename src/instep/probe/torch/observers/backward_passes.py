"""Records each backward pass's own gradient, before it is added to others or reduced, as a whole-model sketch."""

from __future__ import annotations

from instep.probe.session import Session
from instep.probe.torch.adapter.weights import Weights
from instep.probe.torch.events import BackwardEnded, Gradient
from instep.probe.torch.sketches import Sketcher
from instep.records.trace import BUCKETS, PART_GROUPS, pack, part_group


class BackwardObserver:
    def __init__(self, session: Session, weights: Weights) -> None:
        self._recorder, self._part = session.recorder, Sketcher()
        self._holdings, self._facts = weights.follow().holdings, session.facts
        # Only of a weight that is cut is it known that the gradients of a team's ranks add up.
        self._cut = tuple(session.plan.controls.whole_sizes)
        session.events.on(Gradient, self._add)
        session.events.on(BackwardEnded, self._end)

    def _add(self, event: Gradient) -> None:
        values, self._facts.parts_cover = event.values, self._cut
        if event.name in self._cut:
            values = self._holdings.weight(event.name, values, None).values()
        if event.name in self._cut or not self._cut:
            self._part.add(event.name, values, into=str(part_group(event.name)))

    def _end(self, _: BackwardEnded) -> None:
        if sums := self._part.values():
            sections = (sums.get(str(section), [0.0] * BUCKETS) for section in range(PART_GROUPS))
            self._recorder.step.parts.append(pack([value for section in sections for value in section]))
        self._part = Sketcher()
