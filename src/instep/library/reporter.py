"""Collecting named values from anywhere in the training code."""

from __future__ import annotations

import contextlib
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from instep.library import history
from instep.library.values import is_tensorflow, is_torch, map_leaves, readable


class _Thread(threading.local):
    def __init__(self) -> None:
        self.reporters: list[Reporter] = []


_thread = _Thread()


class Reporter:
    """Keeps reported values in `observation`. `with reporter:` makes it this thread's current reporter."""

    def __init__(self) -> None:
        self.observation: dict[str, Any] = {}
        # By id, as observers need not be hashable. Holding them keeps their ids from being used again.
        self._observers: dict[int, tuple[str, Any]] = {}
        self._recorded = True

    def __enter__(self) -> Reporter:
        _thread.reporters.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        _thread.reporters.pop()

    @contextlib.contextmanager
    def scope(self, observation: dict[str, Any] | None = None) -> Iterator[dict[str, Any]]:
        """Makes this the current reporter, and has it write to `observation` (or a new dict) within the block."""
        outer, self.observation = self.observation, {} if observation is None else observation
        try:
            with self:
                yield self.observation
        finally:
            self.observation = outer

    def add_observer(self, name: str, observer: Any) -> None:
        """What `observer` reports as "loss" becomes "NAME/loss"."""
        self._observers[id(observer)] = (name, observer)

    def add_observers(self, prefix: str, observers: Iterable[tuple[str, Any]] | Mapping[str, Any] | Any) -> None:
        """Registers each as "PREFIX/NAME". Takes (name, observer) pairs, a dict, or a model with all its parts."""
        for name, observer in _named(observers):
            self.add_observer("/".join(filter(None, [prefix.rstrip("/"), name.lstrip("/")])), observer)

    def report(self, values: Mapping[str, Any], observer: Any = None) -> None:
        if observer is not None and id(observer) not in self._observers:
            raise KeyError(f"This {type(observer).__name__} is not registered with the reporter: call add_observer.")
        _deliver(values, "" if observer is None else self._observers[id(observer)][0], self)


def private_reporter() -> Reporter:
    """One that knows the current reporter's observers, and whose values stay out of the run's history."""
    reporter, outer = Reporter(), get_current_reporter()
    reporter._recorded = False
    reporter._observers = dict(outer._observers) if outer else {}
    return reporter


def get_current_reporter() -> Reporter | None:
    return _thread.reporters[-1] if _thread.reporters else None


def report(values: Mapping[str, Any], observer: Any = None) -> None:
    """Gives values to the current reporter, if there is one, and to the run's history, if instep runs the script."""
    if reporter := get_current_reporter():
        reporter.report(values, observer)
    elif history.is_kept():
        _deliver(values, "" if observer is None else type(observer).__name__, None)


def report_scope(observation: dict[str, Any] | None = None) -> contextlib.AbstractContextManager[dict[str, Any]]:
    """`scope` of the current reporter, or of a new one if there is none."""
    return (get_current_reporter() or Reporter()).scope(observation)


def _named(observers: Any) -> Iterable[tuple[str, Any]]:
    if hasattr(observers, "named_modules"):
        return _modules(observers, "")
    if hasattr(observers, "_flatten_layers"):
        return [("" if layer is observers else layer.name, layer) for layer in observers._flatten_layers()]
    return observers.items() if isinstance(observers, Mapping) else observers


def _modules(module: Any, name: str) -> Iterator[tuple[str, Any]]:
    """As `named_modules`, but a model has the same names whether or not DDP or torch.compile wraps it."""
    yield name, module
    wrapper = any(kind.__name__.endswith("DataParallel") for kind in type(module).__mro__)
    for part, child in module.named_children():
        transparent = wrapper or part in ("_orig_mod", "_checkpoint_wrapped_module")
        yield from _modules(child, name if transparent else f"{name}.{part}".lstrip("."))


def _deliver(values: Mapping[str, Any], prefix: str, reporter: Reporter | None) -> None:
    if not isinstance(values, Mapping):
        raise TypeError(f"report takes a dict of names and values, such as {{'loss': loss}}, not {type(values)}.")
    for name, value in values.items():
        key, value = f"{prefix}/{name}" if prefix else name, readable(value)
        if is_tensorflow(value) and not sys.modules["tensorflow"].executing_eagerly():
            _keep_when_run(key, value, reporter)
        else:
            _keep(key, map_leaves(_detached, value), reporter)


def _keep(key: str, value: Any, reporter: Reporter | None) -> None:
    if reporter is not None:
        reporter.observation[key] = value
    if reporter is None or reporter._recorded:
        history.add(key, value)


def _keep_when_run(key: str, value: Any, reporter: Reporter | None) -> None:
    """Inside `tf.function`, as in Keras' `train_step`, a tensor has a value only while the graph runs."""
    tf = sys.modules["tensorflow"]
    if tf.__internal__.get_enclosing_xla_context() is not None:
        warnings.warn(f"{key!r} can't be reported from code that XLA compiles. Set jit_compile=False.", stacklevel=4)
    else:
        tf.numpy_function(lambda array: _keep(key, array.copy(), reporter), [value], [], stateful=True)


def _detached(value: Any) -> Any:
    if is_torch(value):
        # Scripts go on to divide or reduce a loss in place.
        return value.detach().clone() if value.numel() == 1 else value.detach()
    return sys.modules["tensorflow"].stop_gradient(value) if is_tensorflow(value) else value
