"""Sees each batch size that the script names, and each input that it gives to a model's methods."""

from __future__ import annotations

import contextlib
import numbers
import sys
from typing import Any

from instep.probe.keras.adapter.replicas import Replicas
from instep.probe.keras.events import BatchSizeNamed, InputGiven
from instep.probe.keras.patches import called_by_user, module, wrap
from instep.probe.session import Session

_MOST_CALLS = 200
_STEPS_OF = {"x": ("steps_per_epoch", "steps"), "validation_data": ("validation_steps",)}


class BatchSizes:
    def __init__(self, session: Session, replicas: Replicas) -> None:
        self._session, self._replicas = session, replicas
        self._calls = self._inputs = 0
        self._per_replica = False  # within a function that makes one replica's batches

    def follow_datasets(self) -> None:
        strategy = module("tensorflow.python.distribute.distribute_lib").StrategyBase
        wrap(strategy, "distribute_datasets_from_function", self._from_function)
        for name in ("batch", "padded_batch", "ragged_batch"):
            wrap(module("tensorflow").data.Dataset, name, self._batch)

    def given(self, arguments: dict[str, Any], package: Any, *, training: bool) -> None:
        """Those of `fit`, `evaluate` or `predict`. A control may change them."""
        for name in ("batch_size", "validation_batch_size"):
            if name in arguments:
                arguments[name] = self._named(arguments[name])
        for name, counts in _STEPS_OF.items():
            if (data := arguments.get(name)) is None or self._inputs >= _MOST_CALLS:
                continue
            count = next((one for one in counts if arguments.get(one) is not None), None)
            indexed = package.utils.Sequence if isinstance(data, package.utils.Sequence) else None
            batches = indexed and (len(data) if hasattr(data, "__len__") else data.num_batches)
            steps = int(arguments[count]) if count else None
            event = InputGiven(self._inputs, training and name == "x", indexed, batches, data, steps)
            self._inputs += 1
            arguments[name] = self._session.events.send(event).data
            if count and event.steps != steps:
                arguments[count] = event.steps

    def _named(self, size: Any) -> Any:
        """The batch size to use where the script has just named this one."""
        if not isinstance(size, numbers.Integral) or self._calls >= _MOST_CALLS:
            return size
        event = BatchSizeNamed(self._calls, self._replicas.world if self._per_replica else 1, int(size))
        self._calls += 1
        return size if self._session.events.send(event).size == size else event.size

    def _batch(self, original: Any, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(2).f_code.co_filename
        by_helper = "keras" in caller and "utils" in caller  # such as image_dataset_from_directory
        if module("tensorflow").executing_eagerly() and (by_helper or called_by_user()):
            if args:
                args = (self._named(args[0]), *args[1:])
            with contextlib.suppress(KeyError):
                kwargs["batch_size"] = self._named(kwargs["batch_size"])
        return original(dataset, *args, **kwargs)

    def _from_function(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self._per_replica = True
        try:
            return original(*args, **kwargs)
        finally:
            self._per_replica = False
