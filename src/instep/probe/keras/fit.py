"""`fit`, `evaluate` and `predict`: their epochs, their logs and their batch sizes."""

from __future__ import annotations

import inspect
import sys
import time
from dataclasses import dataclass
from typing import Any

from instep.probe import recorder
from instep.probe.keras import replicas
from instep.probe.keras.patches import module, wrap
from instep.probe.keras.samples import Batch

_LONGEST_SHORTENED = 2000  # batches; the skipped ones are still read
_KEPT_AT_THE_END = 2


@dataclass
class _Fit:
    shuffles: bool
    batch_size: int
    epochs_before: int
    recorded: int  # steps, when the last batch ended
    epochs: int = 0  # begun
    batches: int = 0  # of this epoch
    skipped: range = range(0)
    evaluating: bool = False


_fit: _Fit | None = None
_backend = ""
_epochs = 0  # of all calls of fit
_calls = 0  # of fit, evaluate and predict, that are under way


def install(package: Any) -> None:
    global _backend
    model, callbacks, _backend = package.Model, package.callbacks, package.backend.backend()
    wrap(model, "fit", _run_fit)
    wrap(model, "evaluate", _evaluate)
    wrap(model, "predict", _predict)
    wrap(callbacks.CallbackList, "on_epoch_begin", _epoch_begins)
    wrap(callbacks.CallbackList, "on_train_batch_end", _batch_ends)
    wrap(callbacks.CallbackList, "on_test_end", _test_ends)
    wrap(callbacks.History, "on_epoch_end", _epoch_ends)  # the last callback, so it sees what the others added
    if recorder.current().plan.controls.pinned_weights and _backend == "tensorflow":
        wrap(model, "make_train_function", _make_train_function)


def is_running() -> bool:
    return _calls > 0


def is_training() -> bool:
    return _fit is not None and not _fit.evaluating


def _tracked(original: Any, *args: Any, **kwargs: Any) -> Any:
    global _calls
    _calls += 1
    try:
        return original(*args, **kwargs)
    finally:
        _calls -= 1


def _with_matched_batch(original: Any, model: Any, args: Any, kwargs: Any) -> inspect.BoundArguments:
    call = inspect.signature(original).bind(model, *args, **kwargs)
    batches = sys.modules.get("instep.probe.keras.batches")
    if batches and not _calls and _backend != "torch":
        for name in call.arguments.keys() & {"batch_size", "validation_batch_size"}:
            call.arguments[name] = batches.matched(call.arguments[name])
    return call


def _run_fit(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    global _fit, _epochs
    if _backend != "torch":
        replicas.local()
    replicas.fact("fit")
    if _backend not in ("tensorflow", "torch"):
        replicas.add_to_fact("unsupported", f"Keras on {_backend}")
    if recorder.current().plan.controls.pinned_weights and getattr(model, "jit_compile", False):
        replicas.add_to_fact("controls", "XLA off")
    call = _with_matched_batch(original, model, args, kwargs)
    given = call.arguments
    arrays = given.get("y") is not None
    outer, size = _fit, given.get("batch_size") or 32 * arrays
    _fit = _Fit(arrays and given.get("shuffle", True) is True, size, _epochs, recorder.current().steps)
    try:
        return _tracked(original, *call.args, **call.kwargs)
    finally:
        _epochs, _fit = _epochs + _fit.epochs, outer


def _epoch_begins(original: Any, callbacks: Any, epoch: int, *args: Any, **kwargs: Any) -> Any:
    if _fit and replicas.declared():
        length = next((one.params.get("steps") for one in callbacks.callbacks if one.params), None)
        _fit.batches, _fit.skipped = 0, _middle(length, callbacks.model)
        for replica in replicas.local():
            replica.settle()
            replica.end_turns()  # another call of fit may bring another optimizer
            replica.recorder.epoch = _fit.epochs_before + _fit.epochs
            one = replica.passes.current(training=True)
            one.shuffled, one.dropped = _fit.shuffles, len(_fit.skipped)
            one.length = length and length - one.dropped
        _fit.epochs += 1
    return original(callbacks, epoch, *args, **kwargs)


def _middle(length: int | None, model: Any) -> range:
    """The batches to leave out, so that the budget reaches the last batch, an evaluation and a second epoch."""
    plan = recorder.current().plan
    if not (plan.controls.pinned_weights and length and length <= _LONGEST_SHORTENED) or _backend != "tensorflow":
        return range(0)
    each = getattr(model.optimizer, "gradient_accumulation_steps", None) or plan.controls.accumulation
    kept = max(_KEPT_AT_THE_END + 1, (plan.steps or 0) // 3) * each
    together: Any = getattr(model, "_steps_per_execution", None)  # a variable in tf_keras
    together = together.numpy() if hasattr(together, "numpy") else getattr(model, "steps_per_execution", None) or 1
    if together > 1 or length <= kept * 3 // 2:
        return range(0)
    end = length - _KEPT_AT_THE_END
    return range(end - (length - kept) // each * each, end)


def _make_train_function(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    original(model, *args, **kwargs)
    train, logs = model.train_function, None
    if hasattr(train, "skips"):
        return train

    def train_or_skip(iterator: Any) -> Any:
        nonlocal logs
        if _fit is None or _fit.batches not in _fit.skipped:
            logs = train(iterator)
            return logs
        shards = module("instep.probe.keras.graph").per_replica(model.distribute_strategy, next(iterator))
        for replica, shard in zip(replicas.local(), shards, strict=True):
            replica.passes.add(Batch.of([tensor.numpy() for tensor in shard]), training=True)
        return logs

    train_or_skip.skips = True  # type: ignore[attr-defined]
    model.train_function = train_or_skip
    return train_or_skip


def _batch_ends(original: Any, *args: Any, **kwargs: Any) -> Any:
    if _fit:
        _fit.batches += 1
        this = recorder.current()
        if this.facts.get("xla") and this.steps == _fit.recorded:  # nothing in a compiled step can call back
            for replica in replicas.local():
                replica.next.samples = _fit.batch_size // replicas.world()
                replica.batch = None
                replica.end_step(0, None)
        _fit.recorded = this.steps
    replicas.stop_if_over_budget()
    return original(*args, **kwargs)


def _epoch_ends(original: Any, history: Any, epoch: int, logs: Any = None) -> Any:
    if _fit and replicas.declared():
        for replica in replicas.local():
            replica.passes.finish(training=True)
        for name, value in (logs or {}).items():
            _log(name, value, epoch, evaluated=name.startswith("val_"))
    return original(history, epoch, logs)


def _log(name: str, value: Any, label: float | None, *, evaluated: bool) -> None:
    try:
        number = float(value)
    except (TypeError, ValueError):  # a figure per class, or no number at all
        return
    this = recorder.current()
    before, this.evaluated = this.evaluated, evaluated
    this.log(name, number, "keras", label)
    this.evaluated = before


def _test_ends(original: Any, callbacks: Any, logs: Any = None) -> Any:
    if replicas.declared():
        _end_evaluation()
        if _fit is None:
            for name, value in (logs or {}).items():
                _log(f"test_{name}", value, None, evaluated=True)
    return original(callbacks, logs)


def _end_evaluation() -> None:
    for replica in replicas.local():
        replica.settle()
        replica.passes.finish(training=False)


def _evaluate(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    call, outer = _with_matched_batch(original, model, args, kwargs), _fit
    rows = [replica.evaluated_rows for replica in replicas.local()] if replicas.declared() else []
    began = time.perf_counter()
    if outer:
        outer.evaluating = True
    try:
        result = _tracked(original, *call.args, **call.kwargs)
    finally:
        if outer:
            outer.evaluating = False
    for replica, before in zip(replicas.local() if rows else (), rows, strict=True):
        timed = [replica.evaluated_rows - before, time.perf_counter() - began]
        if len(known := replica.recorder.facts.get("inference", [])) < 100:
            replica.recorder.fact("inference", [*known, timed])
    return result


def _predict(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    call = _with_matched_batch(original, model, args, kwargs)
    result = _tracked(original, *call.args, **call.kwargs)
    if replicas.declared():
        _end_evaluation()
    return result
