"""Records each step's loss and samples, and what the script asked of its input."""

from __future__ import annotations

from instep.probe.events import OptionsParsed
from instep.probe.keras import sketches
from instep.probe.keras.events import Backward, BatchSizeNamed, Draw, InputGiven
from instep.probe.session import Session


def install(session: Session) -> None:
    plan, facts = session.plan, session.facts
    options: dict[str, int] = {}

    def batch_size_named(event: BatchSizeNamed) -> None:
        facts.batch_sizes += (event.size * event.replicas,)

    def input_given(event: InputGiven) -> None:
        facts.lengths += ((event.steps or 0, int(event.batches or 0)),)

    def draw(event: Draw) -> None:
        if not event.is_matched:
            session.unmatched(event.operation)

    def backward(event: Backward) -> None:
        step = event.replica.recorder.step
        if event.loss is not None:
            step.loss = (step.loss or 0.0) + event.loss * event.factor
        if event.gradients and plan.observed.backward_passes:
            step.parts.append(sketches.whole_model(event.gradients, event.factor))
        if event.read and (served := event.served):
            step.samples += served.rows
            step.collectives += event.read.collectives
            if event.replica.is_fingerprinting:
                step.fetched += served.marks
                step.inputs.append(served.marks)
                step.content += served.content
            if event.replica.trained == 1 and not plan.is_reference:  # the reference finds out whether one is the size
                facts.batch_options = tuple(name for name, value in options.items() if value == served.rows)

    session.events.on(OptionsParsed, lambda event: options.update(event.values))
    session.events.on(BatchSizeNamed, batch_size_named)
    session.events.on(InputGiven, input_given)
    session.events.on(Draw, draw)
    session.events.on(Backward, backward)
