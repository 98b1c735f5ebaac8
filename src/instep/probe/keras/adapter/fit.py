"""`fit`, `evaluate` and `predict`: their epochs, their logs and their batch sizes."""

from __future__ import annotations

import inspect
import time
from dataclasses import dataclass
from typing import Any

from instep.probe.keras.adapter.batch_sizes import BatchSizes
from instep.probe.keras.adapter.replicas import Replicas
from instep.probe.keras.events import EpochBegins
from instep.probe.keras.patches import wrap
from instep.probe.session import Session

_MOST_TIMED_PASSES = 100


@dataclass
class _Call:
    """Of `fit`."""

    shuffles: bool
    batch_size: int
    epochs_before: int
    recorded: int  # steps, when the last batch ended
    epochs: int = 0  # begun
    batches: int = 0  # of this epoch
    skipped: range = range(0)
    evaluating: bool = False


class Fit:
    def __init__(self, session: Session, replicas: Replicas, batch_sizes: BatchSizes) -> None:
        self._session, self._replicas, self._batch_sizes = session, replicas, batch_sizes
        self._fit: _Call | None = None
        self._backend = ""
        self._packages: list[Any] = []
        self._epochs = 0  # of all calls of fit
        self._calls = 0  # of fit, evaluate and predict, that are under way

    def follow(self, package: Any) -> None:
        model, callbacks, self._backend = package.Model, package.callbacks, package.backend.backend()
        self._packages.append(package)
        wrap(model, "fit", self._run_fit)
        wrap(model, "evaluate", self._evaluate)
        wrap(model, "predict", self._predict)
        wrap(callbacks.CallbackList, "on_epoch_begin", self._epoch_begins)
        wrap(callbacks.CallbackList, "on_train_batch_end", self._batch_ends)
        wrap(callbacks.CallbackList, "on_test_end", self._test_ends)
        wrap(callbacks.History, "on_epoch_end", self._epoch_ends)  # the last callback: it sees what the others added

    @property
    def is_running(self) -> bool:
        return self._calls > 0

    @property
    def is_training(self) -> bool:
        return self._fit is not None and not self._fit.evaluating

    @property
    def skips_this_batch(self) -> bool:
        return self._fit is not None and self._fit.batches in self._fit.skipped

    def _tracked(self, original: Any, call: inspect.BoundArguments) -> Any:
        self._calls += 1
        try:
            return original(*call.args, **call.kwargs)
        finally:
            self._calls -= 1

    def _bound(
        self, original: Any, model: Any, args: Any, kwargs: Any, training: bool = False
    ) -> inspect.BoundArguments:
        call = inspect.signature(original).bind(model, *args, **kwargs)
        if not self._calls and self._backend == "tensorflow":
            package = next(one for one in self._packages if isinstance(model, one.Model))
            self._batch_sizes.given(call.arguments, package, training=training)
        return call

    def _run_fit(self, original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        session = self._session
        if self._backend != "torch":
            self._replicas.local()
        session.facts.fit = True
        if self._backend not in ("tensorflow", "torch"):
            session.unsupported(f"Keras on {self._backend}")
        call = self._bound(original, model, args, kwargs, training=True)
        given = call.arguments
        arrays = given.get("y") is not None
        shuffles, size = arrays and given.get("shuffle", True) is True, given.get("batch_size") or 32 * arrays
        outer, fit = self._fit, _Call(shuffles, size, self._epochs, session.recorder.steps)
        self._fit = fit
        try:
            return self._tracked(original, call)
        finally:
            self._epochs, self._fit = self._epochs + fit.epochs, outer

    def _epoch_begins(self, original: Any, callbacks: Any, epoch: int, *args: Any, **kwargs: Any) -> Any:
        if (fit := self._fit) and self._replicas.are_declared:
            length = next((one.params.get("steps") for one in callbacks.callbacks if one.params), None)
            fit.batches, fit.skipped = 0, self._session.events.send(EpochBegins(callbacks.model, length)).skipped
            for replica in self._replicas.local():
                replica.settle()
                replica.turns.end_step()  # another call of fit may bring another optimizer
                replica.recorder.epoch = fit.epochs_before + fit.epochs
                one = replica.passes.current(training=True)
                one.shuffled, one.dropped = fit.shuffles, len(fit.skipped)
                one.length = length and length - one.dropped
            fit.epochs += 1
        return original(callbacks, epoch, *args, **kwargs)

    def _batch_ends(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if fit := self._fit:
            fit.batches += 1
            recorder = self._session.recorder
            if recorder.facts.xla and recorder.steps == fit.recorded:  # nothing in a compiled step can call back
                for replica in self._replicas.local():
                    replica.recorder.step.samples = fit.batch_size // self._replicas.world
                    replica.batch = None
                    replica.end_step(0, None)
            fit.recorded = recorder.steps
        self._replicas.stop_if_over_budget()
        return original(*args, **kwargs)

    def _epoch_ends(self, original: Any, history: Any, epoch: int, logs: Any = None) -> Any:
        if self._fit and self._replicas.are_declared:
            for replica in self._replicas.local():
                replica.passes.finish(training=True)
            for name, value in (logs or {}).items():
                self._log(name, value, epoch, evaluated=name.startswith("val_"))
        return original(history, epoch, logs)

    def _log(self, name: str, value: Any, label: float | None, *, evaluated: bool) -> None:
        try:
            number = float(value)
        except (TypeError, ValueError):  # a figure per class, or no number at all
            return
        recorder = self._session.recorder
        before, recorder.evaluated = recorder.evaluated, evaluated
        recorder.log(name, number, "keras", label)
        recorder.evaluated = before

    def _test_ends(self, original: Any, callbacks: Any, logs: Any = None) -> Any:
        if self._replicas.are_declared:
            self._end_evaluation()
            if self._fit is None:
                for name, value in (logs or {}).items():
                    self._log(f"test_{name}", value, None, evaluated=True)
        return original(callbacks, logs)

    def _end_evaluation(self) -> None:
        for replica in self._replicas.local():
            replica.settle()
            replica.passes.finish(training=False)

    def _evaluate(self, original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        call, outer = self._bound(original, model, args, kwargs), self._fit
        rows = {one: one.evaluated_rows for one in self._replicas.local()} if self._replicas.are_declared else {}
        began = time.perf_counter()
        if outer:
            outer.evaluating = True
        try:
            result = self._tracked(original, call)
        finally:
            if outer:
                outer.evaluating = False
        for replica, before in rows.items():
            if len((facts := replica.recorder.facts).inference) < _MOST_TIMED_PASSES:
                facts.inference += ((replica.evaluated_rows - before, time.perf_counter() - began),)
        return result

    def _predict(self, original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        result = self._tracked(original, self._bound(original, model, args, kwargs))
        if self._replicas.are_declared:
            self._end_evaluation()
        return result
