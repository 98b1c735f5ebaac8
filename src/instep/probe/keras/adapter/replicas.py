"""This process's replicas. Each follows its batches to the optimizer, and writes a trace of its own."""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence
from typing import Any

from instep.library.gpus import used_gpu
from instep.probe.keras.adapter.workers import Workers
from instep.probe.keras.events import Backward, BatchEvaluated, BuffersSeen, StepEnded, StepWritten, Update, Updated
from instep.probe.keras.samples import Batch, Passes
from instep.probe.keras.sketches import Arrays
from instep.probe.recorder import Recorder
from instep.probe.session import Session
from instep.probe.shifts import ShiftWork
from instep.probe.stopwatch import Stopwatch
from instep.probe.turns import Turns
from instep.records.facts import including
from instep.records.trace import Phase, Step


class Replicas:
    def __init__(self, session: Session, workers: Workers) -> None:
        self._session, self._workers = session, workers
        self._local: list[Replica] = []
        self.runs = 0  # calls of Strategy.run that are under way
        self.unscaled: dict[int, tuple[Any, Any]] = {}  # by replica: the last scaled loss, and what it was made from

    @property
    def are_declared(self) -> bool:
        return bool(self._local)

    @property
    def in_step(self) -> bool:
        return self.runs > 0

    @property
    def world(self) -> int:
        return self._session.recorder.world

    @property
    def show_tensors(self) -> bool:
        """Whether anybody wants the weights and gradients of each update, which must be fetched from the device."""
        return any(map(self._session.events.is_heard, (Update, StepEnded)))

    def local(self) -> Sequence[Replica]:
        """A script that trains without a strategy is one process with one replica."""
        if not self._local:
            self._workers.decide(one_process=True)
            self.declare("", 0, 1, 1)
        return self._local

    def declare(self, strategy: str, first: int, world: int, here: int) -> None:
        """Opens the traces of this process's replicas, which are the ranks from `first` on."""
        device = self._device_name() if self._session.plan.gpu else "cpu"
        for place in range(max(here, len(self._local))):
            recorder = self._session.open(
                rank=first + place, world=world, framework="keras", device=device, backend=strategy, replica=place
            )
            if device != "cpu":
                recorder.share_of_gpu = lambda: 1.0  # as TensorFlow takes it all by default
            if place == len(self._local):
                self._local.append(Replica(self._session, self, recorder))

    def trained_by(self, package: str) -> None:
        """Both Keras packages may be loaded; the optimizer tells which one trains."""
        for place, replica in enumerate(self.local()):
            if was := replica.recorder.header:
                self._session.open(
                    rank=was.rank,
                    world=was.world,
                    framework=package,
                    device=was.device,
                    backend=was.backend,
                    replica=place,
                )

    def stop_if_over_budget(self) -> None:
        """A full run ends from the script's own thread, between two steps."""
        if self._local and self._local[0].over_budget:
            self._session.stop_at_budget()

    def _device_name(self) -> str:
        if (tf := sys.modules.get("tensorflow")) and (gpus := tf.config.get_visible_devices("GPU")):
            self._session.recorder.device_memory = lambda: tf.config.experimental.get_memory_info("GPU:0")["peak"]
            details = tf.config.experimental.get_device_details(gpus[0])
            has_tf32 = details.get("compute_capability", (0, 0)) >= (8, 0)
            if has_tf32 and tf.config.experimental.tensor_float_32_execution_enabled():
                self._session.facts.precisions = including(self._session.facts.precisions, "TF32")
            return str(details.get("device_name", "gpu"))
        if (torch := sys.modules.get("torch")) and (gpu := used_gpu()) is not None:
            return str(torch.cuda.get_device_name(gpu))
        return "cpu"


class Replica:
    def __init__(self, session: Session, replicas: Replicas, recorder: Recorder) -> None:
        self._session, self._replicas, self._send = session, replicas, session.events.send
        self.recorder = recorder
        self.passes = Passes(recorder, fingerprinted=session.plan.observed.samples)
        self.batch: Batch | None = None  # as the script read it; it counts as evaluated unless a gradient follows
        self.served: Batch | None = None  # what the model got
        self.trained = 0  # batches
        self.backwards = 0  # passes, in the steps that have ended
        self._draws = 0  # of random numbers, for the current batch
        self.evaluated_rows = 0
        self.over_budget = False
        self.turns = Turns()
        self._stopwatch = Stopwatch(between_steps=Phase.DATA) if session.plan.is_timed else None
        shifts = session.plan.shifts if recorder is session.recorder else None  # the first rests for its process
        self._shift_work = ShiftWork(session, shifts) if shifts else None
        self.first_buffers: dict[str, Any] = {}
        self._trained_before = 0  # this step
        self._starts_a_pass = False
        self._update: Update | None = None
        session.before_end += [self.settle, self.passes.write_unfinished]

    @property
    def is_fingerprinting(self) -> bool:
        return self._session.is_fingerprinting(self.recorder)

    def begins(self, phase: Phase) -> None:
        if self._stopwatch:
            self._stopwatch.begin(phase, time.perf_counter())

    def iterates(self) -> None:
        """A loop of the script's own starts over a data set."""
        self.settle()
        self._starts_a_pass = True

    def receives(self, batch: Batch, served: Batch | None = None) -> None:
        self.settle()
        self.batch, self.served, self._draws = batch, served or batch, 0
        self.recorder.evaluated = True  # unless a gradient follows

    def settle(self) -> None:
        """Counts the last batch as evaluated, if nothing was learned from it."""
        if self.batch and self.batch.rows:
            self.passes.add(self.batch, training=False)
            self.evaluated_rows += self.batch.rows
            self._send(BatchEvaluated(self, self.batch))
        if self.batch:
            self._starts_a_pass = False
        self.batch = None

    def draws(self) -> tuple[int, int]:
        """Numbers a draw, alike on both sides."""
        self._draws += 1
        return self.trained, self._draws

    def calls_a_collective(self) -> None:
        if self.batch:
            self.batch.collectives += 1

    def sees_buffers(self, buffers: Arrays) -> None:
        if new := {name: values.copy() for name, values in buffers.items() if name not in self.first_buffers}:
            self.first_buffers.update(new)
            self._send(BuffersSeen(self, new))

    def backward(self, loss: float | None, gradients: Arrays | None = None, factor: float = 1.0) -> None:
        self.recorder.step.backwards += 1
        self.recorder.evaluated = False
        self.passes.finish(training=False)
        if self.batch:
            if self._starts_a_pass and self.passes.finish(training=True):
                self.recorder.epoch += 1
            self.passes.add(self.batch, training=True)
            self.trained += 1
        self._send(Backward(self, loss, gradients or {}, factor, self.batch, self.served))
        self.batch, self._starts_a_pass = None, False

    def before_update(self, gradients: Arrays, weights: Arrays) -> None:
        self._update = self._send(Update(self, gradients, weights))

    def after_update(self, optimizer: int, rate: float | None, weights: Arrays, buffers: Arrays) -> Arrays:
        """Ends a step whose tensors are shown, and gives the values that controls want weights and buffers set to."""
        if self._update is None:  # the optimizer only accumulated
            return {}
        update, self._update = self._update, None
        self._send(Updated(update, weights, buffers))
        self.end_step(optimizer, rate)
        return self._send(StepEnded(self, self.turns.step, {name: weights[name] for name in update.weights})).assigned

    def forget_skipped_update(self) -> None:
        """After a loss scaler's turn, which has ended the step unless the gradient overflowed."""
        self.recorder.step, self.trained = Step(0, 0.0), self._trained_before

    def end_step(self, optimizer: int, rate: float | None) -> None:
        plan, recorder, number = self._session.plan, self.recorder, self.turns.take(optimizer)
        step, recorder.step = recorder.step, Step(0, 0.0)
        self.backwards, self._trained_before = self.backwards + step.backwards, self.trained
        if plan.steps is not None and number >= plan.steps:
            self.stop()
            return
        step.step, step.epoch, step.time = number, recorder.epoch, time.perf_counter()
        step.lr = [] if rate is None else [rate]
        if self._stopwatch and not self._session.facts.xla:  # a compiled step shows none
            step.phases = self._stopwatch.end_step(step.time)
        if self._shift_work:
            self._shift_work.note_in(step)
        recorder.steps = number + 1
        recorder.write(step)
        self._send(StepWritten(self, step))
        if self._shift_work and self._shift_work.is_over(number):
            self._shift_work.rest()

    def stop(self) -> None:
        self.over_budget = True
        # With pinned weights a rank waits to be ended, which it can do from within a graph too.
        if self._session.plan.controls.pinned_weights and all(one.over_budget for one in self._replicas.local()):
            self._session.stop_at_budget()
