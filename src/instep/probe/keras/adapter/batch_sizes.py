"""Sees each batch size that the script names."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

from instep.probe.keras.adapter.replicas import Replicas
from instep.probe.keras.events import BatchSizeNamed
from instep.probe.keras.patches import called_by_user, module, wrap
from instep.probe.session import Session

_MOST_CALLS = 200


class BatchSizes:
    def __init__(self, session: Session, replicas: Replicas) -> None:
        self._session, self._replicas = session, replicas
        self._calls = 0
        self._per_replica = False  # within a function that makes one replica's batches

    def follow_datasets(self) -> None:
        strategy = module("tensorflow.python.distribute.distribute_lib").StrategyBase
        wrap(strategy, "distribute_datasets_from_function", self._from_function)
        for name in ("batch", "padded_batch", "ragged_batch"):
            wrap(module("tensorflow").data.Dataset, name, self._batch)

    def named(self, size: Any) -> Any:
        """The batch size to use where the script has just named this one."""
        if not isinstance(size, int) or self._calls >= _MOST_CALLS:
            return size
        event = BatchSizeNamed(self._calls, self._replicas.world if self._per_replica else 1, size)
        self._calls += 1
        return self._session.events.send(event).size

    def _batch(self, original: Any, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(2).f_code.co_filename
        by_helper = "keras" in caller and "utils" in caller  # such as image_dataset_from_directory
        if module("tensorflow").executing_eagerly() and (by_helper or called_by_user()):
            if args:
                args = (self.named(args[0]), *args[1:])
            with contextlib.suppress(KeyError):
                kwargs["batch_size"] = self.named(kwargs["batch_size"])
        return original(dataset, *args, **kwargs)

    def _from_function(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self._per_replica = True
        try:
            return original(*args, **kwargs)
        finally:
            self._per_replica = False
