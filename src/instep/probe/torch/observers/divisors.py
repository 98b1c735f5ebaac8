"""Records the numbers by which the first loss is divided, from its graph. One of them may be a fixed batch size."""

from __future__ import annotations

import contextlib

from instep.probe.session import Session
from instep.probe.torch.events import Backward

_ARITHMETIC = ("AddBackward", "SubBackward", "MulBackward", "DivBackward", "NegBackward", "ToCopyBackward")
_MOST_NODES = 64


def install(session: Session) -> None:
    def look(event: Backward) -> None:
        if session.recorder.steps or session.recorder.step.divisors:
            return
        nodes = [getattr(event.loss, "grad_fn", None)]
        for node in nodes:
            if node is None or not node.name().startswith(_ARITHMETIC) or len(nodes) > _MOST_NODES:
                continue
            nodes += [inner for inner, _ in node.next_functions]
            with contextlib.suppress(AttributeError, RuntimeError, TypeError):  # no one number
                if node.name().startswith("Div") and node._raw_saved_other.unpack_hook is None:
                    session.recorder.step.divisors.append(float(node._saved_other.detach()))

    session.events.on(Backward, look)
