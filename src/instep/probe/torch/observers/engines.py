"""Records where a script does its engine's work again, or in vain."""

from __future__ import annotations

import contextlib
import math

from instep.probe.session import Session
from instep.probe.torch.events import Clipping, EngineBackward, EngineStepped

_SUMS = ("AddBackward", "SumBackward", "SubBackward")
_SUM_AS_A_REDUCTION = 2  # in the nodes of torch's losses


class EngineObserver:
    def __init__(self, session: Session) -> None:
        self._facts = session.facts
        self._asked = math.inf  # the norm to which the script clips
        session.events.on(EngineBackward, self._backward)
        session.events.on(Clipping, lambda event: setattr(self, "_asked", event.norm or self._asked))
        session.events.on(EngineStepped, self._stepped)

    def _backward(self, event: EngineBackward) -> None:
        node = event.loss.grad_fn
        if event.accumulation == 1 or node is None or not node.name().startswith("DivBackward"):
            return
        with contextlib.suppress(RuntimeError):  # no one number
            if not node._saved_other.requires_grad and float(node._saved_other) == event.accumulation:
                divided = node.next_functions[0][0]
                is_a_sum = getattr(divided, "_saved_reduction", None) == _SUM_AS_A_REDUCTION
                self._facts.divides_a_sum = is_a_sum or divided.name().startswith(_SUMS)
                self._facts.divides_twice = event.accumulation

    def _stepped(self, event: EngineStepped) -> None:
        norm = math.inf if event.norm is None else float(event.norm)
        if 1.01 * self._asked < min(norm, event.limit or math.inf):
            self._facts.clips_in_vain = True
