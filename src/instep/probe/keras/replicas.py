"""This process's replicas. Each follows its batches to the optimizer, and writes a trace of its own."""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence
from typing import Any

from instep.probe import recorder
from instep.probe.keras import samples, tensors, workers
from instep.probe.keras.samples import Batch, Passes
from instep.probe.keras.tensors import Arrays, Pins
from instep.probe.recorder import Recorder
from instep.records.trace import Step

WATCHED_STEPS = 3  # of a full run, in which its samples are fingerprinted

_local: list[Replica] = []


class Replica:
    def __init__(self, this: Recorder) -> None:
        self.recorder, self.plan = this, this.plan
        self.passes = Passes(this)
        self.batch: Batch | None = None  # as the script read it; it counts as evaluated unless a gradient follows
        self.served: Batch | None = None  # what the model got
        self.trained = 0  # batches
        self.draws = 0  # of random numbers, for the current batch
        self.evaluated_rows = 0
        self.over_budget = False
        self.next = Step(0, 0.0)
        self._starts_a_pass = False
        self._pins = Pins(this.plan)
        self._step = 0
        self._stepped: set[int] = set()  # the optimizers that have had their turn in this step
        self._updating: tuple[Arrays, Arrays] | None = None
        self._first_buffers: dict[str, Any] = {}
        this.before_end.insert(0, self.settle)

    @property
    def watching(self) -> bool:
        return self.plan.controls.pinned_weights or self.recorder.steps < WATCHED_STEPS

    def iterates(self) -> None:
        """A loop of the script's own starts over a data set."""
        self.settle()
        self._starts_a_pass = True

    def receives(self, batch: Batch, served: Batch | None = None) -> None:
        self.settle()
        self.batch, self.served, self.draws = batch, served or batch, 0

    def settle(self) -> None:
        """Counts the last batch as evaluated, if nothing was learned from it."""
        if self.batch and self.batch.rows:
            self.passes.add(self.batch, training=False)
            self.evaluated_rows += self.batch.rows
            self.recorder.evaluated = True
        if self.batch:
            self._starts_a_pass = False
        self.batch = None

    def backward(self, loss: float | None, gradients: Arrays | None = None, factor: float = 1.0) -> None:
        """`factor` makes the mean over the replicas the global loss, where the framework adds them up."""
        step = self.next
        step.backwards += 1
        if loss is not None:
            step.loss = (step.loss or 0.0) + loss * factor
        if gradients:
            step.parts.append(tensors.whole_model(gradients, factor))
        self.recorder.evaluated = False
        self.passes.finish(training=False)
        if self.batch and self.served:
            if self._starts_a_pass and self.passes.finish(training=True):
                self.recorder.epoch += 1
            self.passes.add(self.batch, training=True)
            step.samples += self.served.rows
            if self.watching:
                step.fetched += self.served.marks
                step.inputs.append(self.served.marks)
                step.content += self.served.content
            if self.plan.controls.pinned_weights:
                samples.keep(self.recorder, self.batch)
            self.trained += 1
        self.batch, self._starts_a_pass = None, False

    def before_update(self, gradients: Arrays, weights: Arrays) -> None:
        """The reduced gradients, as the optimizer is about to apply them."""
        self.next.gradient = tensors.sketches(gradients)
        self._pins.before_update(self.next, weights)
        self._updating = gradients, weights

    def after_update(self, optimizer: int, rate: float | None, weights: Arrays, buffers: Arrays) -> Arrays:
        """Ends a step of the step check, and gives the values that the weights and buffers are to be set to."""
        if self._updating is None:  # the optimizer only accumulated
            return {}
        (gradients, before), self._updating = self._updating, None
        step = self.next
        step.update = tensors.sketches({name: (weights[name] - before[name]) * gradients[name] for name in gradients})
        step.buffer = tensors.sketches(buffers)
        self.end_step(optimizer, rate)
        per_replica = self.recorder.facts.get("batchnorm_buffers", [])
        # Each replica's statistics would otherwise leak into its evaluation, and pass for a wrong metric.
        restored = {name: values for name, values in self._first_buffers.items() if name in per_replica}
        return {**{name: self._pins.advance(name, step.step) for name in before}, **restored}

    def sees_buffers(self, buffers: Arrays) -> None:
        new = {name: values.copy() for name, values in buffers.items() if name not in self._first_buffers}
        self._first_buffers.update(new)
        self.next.start.update(tensors.sketches(new))
        self.next.shapes.update({name: list(values.shape) for name, values in new.items()})

    def end_turns(self) -> None:
        """Optimizers that take turns share a step. The next one to come begins another."""
        self._step += bool(self._stepped)
        self._stepped.clear()

    def end_step(self, optimizer: int, rate: float | None) -> None:
        if optimizer in self._stepped:
            self.end_turns()
        self._stepped.add(optimizer)
        step, self.next = self.next, Step(0, 0.0)
        if self.plan.steps is not None and self._step >= self.plan.steps:
            self.over_budget = True
            if self.plan.controls.pinned_weights and all(replica.over_budget for replica in _local):
                recorder.current().stop_at_budget()
            return
        step.step, step.epoch, step.time = self._step, self.recorder.epoch, time.perf_counter()
        step.lr = [] if rate is None else [rate]
        self.recorder.steps = self._step + 1
        self.recorder.write(step)


def declare(strategy: str, first: int, replicas: int, here: int) -> None:
    """Opens the traces of this process's replicas, which are the ranks from `first` on."""
    main = recorder.current()
    while len(_local) < here:
        this = Recorder(main.plan) if _local else main
        main.replicas += [this] * bool(_local)
        _local.append(Replica(this))
    for place, replica in enumerate(_local):
        replica.recorder.open(
            rank=first + place,
            world=replicas,
            framework="keras",
            device=_device_name() if main.plan.gpu else "cpu",
            backend=strategy,
        )


def trained_by(package: str) -> None:
    """Both Keras packages may be loaded; the optimizer tells which one trains."""
    for replica in local():
        if header := replica.recorder.header:
            place = {"rank": header.rank, "world": header.world, "device": header.device, "backend": header.backend}
            replica.recorder.open(framework=package, **place)  # type: ignore[arg-type]


def _device_name() -> str:
    if (tf := sys.modules.get("tensorflow")) and (gpus := tf.config.get_visible_devices("GPU")):
        recorder.current().device_memory = lambda: tf.config.experimental.get_memory_info("GPU:0")["peak"]
        return str(tf.config.experimental.get_device_details(gpus[0]).get("device_name", "gpu"))
    return "gpu"


def declared() -> bool:
    return bool(_local)


def local() -> Sequence[Replica]:
    """A script that trains without a strategy is one process with one replica."""
    if not _local:
        workers.decide(one_process=True)
        declare("", 0, 1, 1)
    return _local


def world() -> int:
    header = recorder.current().header
    return header.world if header else 1


def fact(name: str, value: Any = True) -> None:
    for this in [recorder.current(), *recorder.current().replicas]:
        this.fact(name, value)


def add_to_fact(name: str, item: str) -> None:
    for this in [recorder.current(), *recorder.current().replicas]:
        this.add_to_fact(name, item)


def stop_if_over_budget() -> None:
    """A full run ends from the script's own thread, between two steps."""
    if _local and _local[0].over_budget:
        recorder.current().stop_at_budget()
