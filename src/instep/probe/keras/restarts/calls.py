"""Stands around each outermost call of a layer or model in training. In a graph, that is when it is traced."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from instep.probe.keras.adapter.replicas import Replicas
from instep.probe.keras.patches import in_xla, module, wrap
from instep.probe.keras.restarts import values


@dataclass
class Call:
    package: Any  # keras or tf_keras
    model: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def tensors(self) -> list[Any]:
        return list(filter(values.is_tensor, values.leaves(self.package, (self.args, self.kwargs))))


class Calls:
    def __init__(self, replicas: Replicas) -> None:
        self._replicas = replicas
        self._thread = threading.local()  # each replica has one

    def intercept(self, package: Any, around: Callable[[Call, Callable[[], Any]], Any]) -> None:
        """`around(call, run)` takes the place of such a call, and makes it through `run`."""

        def outermost(original: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
            call, run = Call(package, layer, args, kwargs), functools.partial(original, layer, *args, **kwargs)
            if getattr(self._thread, "inside", False) or not self._is_trained(call):
                return run()
            with self.inside():
                return around(call, run)

        wrap(package.layers.Layer, "__call__", outermost)

    @contextlib.contextmanager
    def inside(self) -> Iterator[None]:
        """Calls in this block are not outermost. It counts as a step even without a strategy, so its draws are seen."""
        self._thread.inside = True
        self._replicas.runs += 1
        try:
            yield
        finally:
            self._thread.inside = False
            self._replicas.runs -= 1

    def _is_trained(self, call: Call) -> bool:
        if values.on_torch(call.package):
            in_fit = self._replicas.are_declared and self._replicas.local()[0].batch is not None
            learns = in_fit and module("torch").is_grad_enabled()
        else:
            learns = module("tensorflow.python.eager.record").could_possibly_record() and not in_xla()
        return learns and not isinstance(call.model, call.package.metrics.Metric) and bool(call.tensors)
