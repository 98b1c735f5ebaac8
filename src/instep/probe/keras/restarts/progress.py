"""Records what a restarted training must carry on with: samples, rates, weights and the optimizer's state."""

from __future__ import annotations

import collections
import functools
import json
import time
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from instep.probe import checkpoints
from instep.probe.checkpoints import DETAILED_TURNS, Sketches, Turn
from instep.probe.keras import sketches
from instep.probe.keras.adapter.replicas import Replicas
from instep.probe.keras.events import Draw
from instep.probe.keras.patches import call_back, in_xla, local_replica, module, wrap
from instep.probe.keras.restarts import updates, values
from instep.probe.keras.restarts.calls import Call
from instep.probe.keras.samples import Batch
from instep.probe.session import Session
from instep.probe.snapshots import Snapshots
from instep.probe.turns import Turns
from instep.records.folders import read_json, write_whole


@dataclass
class _Course:
    """Of one replica."""

    turn: Turn = field(default_factory=lambda: Turn(0, False, [], [], 0))
    turns: int = 0
    steps: Turns = field(default_factory=Turns)
    detailed_until: int = DETAILED_TURNS
    optimizers: set[int] = field(default_factory=set)
    buffers: dict[int, Any] = field(default_factory=dict)  # by id, as this turn's first call of their layer found them


class Progress:
    def __init__(self, session: Session, replicas: Replicas) -> None:
        self._session, self._replicas = session, replicas
        self._courses: dict[int, _Course] = collections.defaultdict(_Course)
        self._snapshots = Snapshots(session.plan, keras=True)
        self._saved: tuple[int, list[str]] = (-1, [])  # the latest turn, and what was written before it
        self._epochs_left, self._stops_early = 0, False
        self._epoch_began: int | None = None  # at this step
        self._saving_epoch_began: int | None = None  # likewise, of one that saved after its last batch
        session.events.on(Draw, self._draw)

    def follow(self, package: Any) -> None:
        updates.intercept(package, functools.partial(self._update, package))
        wrap(package.callbacks.CallbackList, "on_epoch_begin", functools.partial(self._epoch_begins, package))
        wrap(package.callbacks.CallbackList, "on_epoch_end", self._epoch_ends)
        if values.on_torch(package):
            wrap(module("keras.src.backend.torch.random"), "torch_seed_generator", self._draw_on_torch)

    def forward(self, call: Call, run: Callable[[], Any]) -> Any:
        course, package, inputs = self._courses[values.place(call.package)], call.package, call.tensors
        buffers = _buffers(call.model)

        def see(*arrays: Any) -> None:
            course.turn.inputs.append(_fingerprint(arrays[: len(inputs)]))
            for buffer, array in zip(buffers, arrays[len(inputs) :], strict=True):
                course.buffers.setdefault(id(buffer), np.array(array))

        values.fetch(package, see, [*inputs, *(values.read(package, buffer) for buffer in buffers)])
        return run()

    def _draw(self, event: Draw) -> None:
        call_back(functools.partial(self._drew, self._courses[local_replica()]), [event.value])

    def _draw_on_torch(self, original: Any, seed: Any) -> Any:
        generator = original(seed)
        if generator is not None and self._replicas.in_step:
            self._drew(self._courses[0], generator.initial_seed())
        return generator

    def _drew(self, course: _Course, value: Any) -> None:
        course.turn.drew, course.turn.generators = True, _fingerprint([course.turn.generators, value])

    def _epoch_begins(self, package: Any, original: Any, callbacks: Any, epoch: int, *args: Any, **kwargs: Any) -> Any:
        given, kinds = callbacks.callbacks, package.callbacks
        epochs = next((one.params.get("epochs") for one in given if one.params), None)
        self._epochs_left = int(epochs - epoch) if epochs else 0
        self._stops_early = any(isinstance(one, kinds.EarlyStopping) for one in given)
        if any(isinstance(one, kinds.ReduceLROnPlateau) for one in given):
            self._session.facts.rate_follows_metric = True
        for course in self._courses.values():
            course.steps.end_step()  # another call of fit may bring another optimizer
        self._epoch_began = self._courses[0].steps.step
        return original(callbacks, epoch, *args, **kwargs)

    def _epoch_ends(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if self._keeps_snapshots and self._snapshots.are_due():
            self._saving_epoch_began = self._epoch_began
        self._epochs_left, self._epoch_began = 0, None
        return original(*args, **kwargs)

    @property
    def _keeps_snapshots(self) -> bool:
        return self._session.plan.restart == "unbroken" and self._session.recorder.rank == 0

    def _update(self, package: Any, optimizer: Any, held: list[Any]) -> None:
        if not values.on_torch(package) and in_xla():
            return
        # By place: the same layers have other names in a model that was loaded.
        weights = {f"trainable_weights[{place}]": weight for place, weight in enumerate(held)}
        state, place, rate = updates.state_of(optimizer, weights), values.place(package), updates.rate_of(optimizer)

        def record(value: Any, *arrays: Any) -> None:
            turn = self._begin_turn(place, id(optimizer), float(value))
            course = self._courses[place]
            if course.turns < course.detailed_until:
                turn.weights, turn.optimizer = _sketch(weights, arrays), _sketch(state, arrays[len(weights) :])
                names = [f"non_trainable_weights[{number}]" for number in range(len(course.buffers))]
                turn.buffers = _sketch(names, list(course.buffers.values()))
            checkpoints.append(self._session.files, self._replicas.local()[place].recorder.rank, turn)
            course.turn, course.turns, course.buffers = Turn(0, False, [], [], 0), course.turns + 1, {}

        rate = values.read(package, rate) if hasattr(rate, "assign") else rate
        values.fetch(package, record, [rate, *(values.read(package, v) for v in (*weights.values(), *state.values()))])

    def _begin_turn(self, place: int, optimizer: int, rate: float) -> Turn:
        course = self._courses[place]
        turn = course.turn
        turn.step, turn.first, turn.lr = course.steps.take(optimizer), optimizer not in course.optimizers, [rate]
        turn.epochs_left, turn.stops_early = self._epochs_left, self._stops_early
        course.optimizers.add(optimizer)
        if self._session.plan.restart == "unbroken" and not self._session.facts.unsupported:
            if course.turns > self._saved[0]:  # the first replica of this process to come this far
                self._saved = course.turns, self._new_checkpoints(course.turns, turn.step)
            turn.saved = self._saved[1]
        if turn.saved:
            course.detailed_until = course.turns + DETAILED_TURNS
        if turn.saved and place == 0:
            began = self._epoch_began if self._saving_epoch_began is None else self._saving_epoch_began
            turn.into_epoch, self._saving_epoch_began = 0 if began is None else turn.step - began, None
        return turn

    def _new_checkpoints(self, turn: int, step: int) -> list[str]:
        """The workers meet through files, as this runs within a graph, where no collective can be started."""
        files, rank = self._session.files, self._session.recorder.rank
        if rank:
            write_whole(files.message("turn", rank), json.dumps(turn))
            while (answer := read_json(files.message("saved", 0))) is None or answer[0] < turn:
                time.sleep(0.002)
            return list(answer[1])
        others = self._replicas.world // len(self._replicas.local()) - 1
        while sum(reached >= turn for reached in files.messages("turn").values()) < others:
            time.sleep(0.002)
        saved = self._snapshots.new_checkpoints(turn, step)
        write_whole(files.message("saved", 0), json.dumps([turn, saved]))
        return saved


def _buffers(model: Any) -> list[Any]:
    """Running statistics and frozen weights. tf_keras counts its metrics' variables among them."""
    if not model.built:
        return []
    of_metrics = {id(variable) for metric in model.metrics for variable in metric.variables}
    return [one for one in model.non_trainable_weights if id(one) not in of_metrics and "float" in str(one.dtype)]


def _fingerprint(arrays: Sequence[Any]) -> int:
    marks = [Batch.of([np.asarray(array)[None]]).marks for array in arrays]
    return zlib.crc32(repr(marks).encode())


def _sketch(names: Any, arrays: Sequence[Any]) -> Sketches:
    return {name: sketches.unpacked(name, array) for name, array in zip(names, arrays, strict=False)}
